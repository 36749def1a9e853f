"""Includes and imports point one way: down the layers of docs/architecture.md. Needs no build."""

import ast
import graphlib

import pytest

from tools import sources
from tools.manifest import PACKAGE, ROOT

# These build on each other. Any other family builds on them all, and on no other.
BASIC_FAMILIES = ["quantize", "elementwise", "gemm"]
# Layers from the lowest; "*" stands for the families.
CORE_LAYERS = ["include", "core", "ptx", "device", "abi", "*"]
PYTHON_LAYERS = [
    "_ops",
    "_base",
    "*",
    "_models",
    "_tuning",
    "deep_gemm",
    "flash_attn",
    "pickled",
    "__init__",
    "__main__",
]
SAME_LAYER = {"layers": "_models", "mamba": "_mamba"}
PYTHON = ROOT / "torch-ext" / PACKAGE


def may_use(user, used, layers):
    def rank(part):
        if part in layers:
            return layers.index(part), 0
        family = part.lstrip("_")
        return layers.index("*"), [*BASIC_FAMILIES, family].index(family)

    return user == used or rank(user) > rank(used)


def core_part(name):
    top, *rest = name.removeprefix("gemm-kernels/").split("/")
    return rest[0] if top == "ops" else top


def python_part(name):
    top = name.split("/")[0].removesuffix(".py")
    return SAME_LAYER.get(top, top)


def includes():
    return {name: sources.includes(name) for name in sources.source_files()}


def imports():
    def file_of(path):
        options = path.with_suffix(".py"), path / "__init__.py"
        return next((option for option in options if option.is_file()), None)

    graph = {}
    for path in PYTHON.rglob("*.py"):
        used = graph[path.relative_to(PYTHON).as_posix()] = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                found = (file_of(base / alias.name) or file_of(base) for alias in node.names)
                used |= {file.relative_to(PYTHON).as_posix() for file in found if file}
    return graph


def against_the_direction(graph, part_of, layers):
    edges = ((user, used) for user, each in graph.items() for used in each)
    return [edge for edge in edges if not may_use(*map(part_of, edge), layers)]


def test_includes_point_down():
    core = {name: used for name, used in includes().items() if name.startswith("gemm-kernels/")}
    assert len(core) > 100
    assert against_the_direction(core, core_part, CORE_LAYERS) == []


def test_the_binding_sees_only_the_c_abi():
    binding = [used for name, used in includes().items() if name.startswith("torch-ext/")]
    outside = {name for used in binding for name in used if not name.startswith("torch-ext/")}
    assert outside == {"gemm-kernels/include/gemm_kernels.h"}


def test_host_code_includes_nothing_of_cuda():
    for name in sources.source_lists()["torch"]:
        assert (
            not name.endswith((".cu", ".cuh")) and "#include <cuda" not in (ROOT / name).read_text()
        ), name


def test_imports_point_down():
    graph = imports()
    assert len(graph) > 50
    assert against_the_direction(graph, python_part, PYTHON_LAYERS) == []


@pytest.mark.parametrize("graph", [includes, imports])
def test_nothing_goes_in_a_circle(graph):
    graphlib.TopologicalSorter(graph()).prepare()


@pytest.mark.parametrize(
    ("user", "used", "allowed"),
    [
        ("moe", "gemm", True),
        ("gemm", "device", True),
        ("quantize", "gemm", False),
        ("device", "quantize", False),
        ("core", "ptx", False),
        ("attention", "moe", False),
    ],
)
def test_the_rule(user, used, allowed):
    assert may_use(user, used, CORE_LAYERS) == allowed
