"""What has been released stays: interface.txt only grows, by `python -m tools.interface`."""

import re
import types

from tools.interface import HEADER, c_facts, declared_functions, python_facts, recorded_facts
from tools.load import load_package
from tools.manifest import ROOT

from .support import need_modules, need_programs


def recorded(language):
    facts = {fact for fact in recorded_facts() if fact.startswith(language + " ")}
    assert facts
    return facts


def test_the_c_abi_is_the_recorded_one():
    need_modules("pycparser")
    need_programs("gcc")
    assert recorded("c") == set(c_facts(HEADER))


def test_the_python_signatures_are_the_recorded_ones():
    assert recorded("python") == set(python_facts(load_package()))


def names_in_tables(heading):
    """The first column of each table in the manual with this heading."""
    manual = "\n".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    tables = re.findall(rf"^\| {heading} \| Does \|\n(.*?)\n\n", manual, re.M | re.S)
    cells = (row.split("|")[1] for table in tables for row in table.splitlines())
    return {name for cell in cells for name in re.findall(r"`(\w+)`", cell)}


def test_the_public_python_names_are_the_documented_ones():
    package, documented = load_package(), names_in_tables("Name")
    assert documented == set(package.__all__)
    assert documented == {name for name in vars(package) if not name.startswith("_")}


def test_the_c_functions_are_the_documented_ones():
    need_modules("pycparser")
    need_programs("gcc")
    calls = names_in_tables("Run call")
    shared = set(re.findall(r"`(gk_\w+)\(\)`", (ROOT / "docs/c-api.md").read_text()))
    assert declared_functions() == calls | {f"{call}_workspace_size" for call in calls} | shared


def test_the_record_tells_a_c_break_from_an_addition(tmp_path):
    need_modules("pycparser")
    need_programs("gcc")

    def facts(fields="int32_t a; int32_t b;", parameter="int32_t x", constants="GK_A = 1"):
        header = tmp_path / "header.h"
        header.write_text(
            f"#include <stdint.h>\ntypedef struct gk_s {{ {fields} }} gk_s;\n"
            f"enum {{ {constants} }};\nint32_t gk_f({parameter});\n"
        )
        return set(c_facts(header))

    old = facts()
    assert old == facts(parameter="int32_t renamed")
    assert old < facts(fields="int32_t a; int32_t b; int64_t c;", constants="GK_A = 1, GK_B")
    assert old - facts(fields="int32_t b; int32_t a;")
    assert old - facts(fields="int32_t a; float b;")
    assert old - facts(parameter="int64_t x")
    assert old - facts(constants="GK_A = 2")


def test_the_record_tells_a_python_break_from_an_addition():
    def facts(function):
        return set(python_facts(types.SimpleNamespace(__all__=["f"], f=function)))

    old = facts(lambda a, b=1, *, c=2: None)
    assert old < facts(lambda a, b=1, e=0, *, d=3, c=2: None)
    assert old - facts(lambda a, b=1: None)
    assert old - facts(lambda a, e=0, b=1, *, c=2: None)
    assert old - facts(lambda a, b=1, *, c=3: None)
    assert old - facts(lambda a, b=1, *, c=2, needed: None)
    assert old - facts(lambda a, /, b=1, *, c=2: None)
