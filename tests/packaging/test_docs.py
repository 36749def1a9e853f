"""Every Python snippet of the manual runs. Those of one page run in order, in one new process."""

import re
import sys

import pytest

from tools.load import find_variant
from tools.manifest import ROOT

from ..models.support import small_model, write_fp8_checkpoint
from .support import BACKEND, BUILD, need_loader, need_modules, run, tool

SNIPPET = re.compile(r"^```python\n(.*?)^```", re.S | re.M)
PAGES = [
    page
    for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/**/*.md"))]
    if "```python" in page.read_text()
]


def program_of(text):
    """The snippets on the lines that they have in the page, so that a traceback points there."""
    lines = []
    for snippet in SNIPPET.finditer(text):
        lines += [""] * (text.count("\n", 0, snippet.start(1)) - len(lines))
        lines += snippet[1].splitlines()
    return "\n".join(lines)


def clone(path, env):
    path.mkdir(parents=True)
    (path / "build").symlink_to(BUILD)


def published(path, env):
    tool("publish", "/".join(path.parts[-2:]), "--build", BUILD, env=env)


def vendored(path, env):
    need_modules("transformers")
    run(sys.executable, ROOT / "examples/vendored_model/modeling_fp8_mlp.py", path, env=env)
    tool("vendor", path, "--build", BUILD)


# What a page may name in quotes, and how to make it. Small models stand in for those on the Hub.
PROPS = {
    "build": lambda path, env: path.symlink_to(BUILD),
    "path/to/the/clone": clone,
    "YOUR-NAME/gemm-kernels": published,
    "my-model": vendored,
    "Qwen/Qwen3-30B-A3B": lambda path, env: small_model("qwen3_moe").save_pretrained(path),
    "Qwen/Qwen3-30B-A3B-FP8": lambda path, env: write_fp8_checkpoint(
        small_model("qwen3_moe"), path
    ),
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_snippets_of_a_page_run(page, hub, tmp_path):
    text = page.read_text()
    assert len(SNIPPET.findall(text)) == text.count("```python"), "a snippet is indented or open"
    program, env = program_of(text), hub.environment(tmp_path / "home")
    if re.search(r"\bkernels\b", program):
        need_loader()
    for name, make in PROPS.items():
        if f'"{name}"' in program:
            make(tmp_path / name, env)
    (tmp_path / "gemm_kernels").symlink_to(find_variant(BACKEND))
    script = tmp_path / f"{page.name}.py"
    script.write_text(program)
    run(sys.executable, script, env=env, cwd=tmp_path)


def test_snippets_keep_their_line_numbers():
    text = "# Title\n```python\na = 1\n```\n```sh\nmake\n```\n```python\nb = a\n```\n"
    assert program_of(text).splitlines() == ["", "", "a = 1", "", "", "", "", "", "b = a"]
