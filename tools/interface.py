"""Appends what is new in the C ABI and the Python package to the record of released interfaces.

Each line is one fact that callers may rely on. A test fails once a recorded line stops being true.
"""

import argparse
import inspect
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .load import load_package
from .manifest import ROOT, run_tool
from .toolchain import run

HEADER = ROOT / "gemm-kernels" / "include" / "gemm_kernels.h"
RECORD = ROOT / "tests" / "packaging" / "interface.txt"
STANDARD_TYPES = ["size_t", *(f"{u}int{bits}_t" for u in ("", "u") for bits in (8, 16, 32, 64))]


def _declarations(header: Path) -> list[Any]:
    import pycparser

    with tempfile.TemporaryDirectory() as folder:
        # pycparser cannot read the system's headers, and needs only their types' names.
        for name in ("stddef.h", "stdint.h"):
            Path(folder, name).touch()
        text = run(["gcc", "-E", "-P", "-DGK_API=", "-nostdinc", f"-I{folder}", header])
    prelude = "".join(f"typedef int {name};" for name in STANDARD_TYPES)
    return list(pycparser.CParser().parse(prelude + text).ext[len(STANDARD_TYPES) :])


def _spell(node: Any) -> str:
    """A type, without the names of what is declared."""
    kind = type(node).__name__
    if kind == "FuncDecl":
        parameters = ", ".join(_spell(parameter.type) for parameter in node.args.params)
        return f"({parameters}) -> {_spell(node.type)}"
    if kind == "PtrDecl":
        return f"*{_spell(node.type)}"
    if kind == "TypeDecl":
        return " ".join([*node.quals, *node.type.names])
    raise NotImplementedError(f"the record has no spelling for a {kind}")


def declared_functions() -> set[str]:
    return {d.name for d in _declarations(HEADER) if type(d.type).__name__ == "FuncDecl"}


def c_facts(header: Path) -> list[str]:
    """Offsets and constants are what the compiler makes of them."""
    facts: list[tuple[str, str]] = []  # a format, and the number that goes into it
    for declared in _declarations(header):
        inner = declared.type
        if type(inner).__name__ == "FuncDecl":
            facts.append((f"function {declared.name}: {_spell(inner)}", "0"))
        elif type(inner).__name__ == "Enum":
            facts += [(f"constant {c.name} = %ld", c.name) for c in inner.values.enumerators]
        elif type(inner.type).__name__ == "Struct":
            # A later version may give a reserved field a name and a meaning.
            for field in (f for f in inner.type.decls if f.name != "reserved"):
                place = f"offsetof({declared.name}, {field.name})"
                facts.append(
                    (f"field {declared.name}.{field.name} at %ld: {_spell(field.type)}", place)
                )
        else:
            facts.append((f"type {declared.name}: {_spell(inner)}", "0"))
    body = "".join(f'printf("c {text}\\n", (long)({number}));\n' for text, number in facts)
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "facts.c"), Path(folder, "facts")
        source.write_text(f"#include <stddef.h>\n#include <stdio.h>\nint main(void) {{\n{body}}}\n")
        run(["gcc", "-w", "-include", header, source, "-o", program])
        return run([program]).splitlines()


def _signature_facts(name: str, function: Any) -> Iterator[str]:
    parameters = list(inspect.signature(function).parameters.values())
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in variadic]
    yield f"python {name} requires ({', '.join(required)})"
    for position, p in enumerate(parameters):
        place = "" if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) else f" at {position}"
        default = "" if p.default is p.empty else f" = {p.default!r}"
        yield f"python {name}({p.name}{default}): {p.kind.description}{place}"


def _public_methods(value: Any) -> dict[str, Any]:
    """A class's own, and a module's `forward` wherever it is defined."""
    if not inspect.isclass(value):
        return {}
    members = {"forward": getattr(value, "forward", None), **vars(value)}
    return {k: v for k, v in members.items() if inspect.isfunction(v) and not k.startswith("_")}


def python_facts(module: Any, prefix: str = "") -> Iterator[str]:
    for name in module.__all__:
        value = getattr(module, name)
        if name == "pickled":  # whose names are fixed, but not what they take
            yield from (f"python pickled.{each} exists" for each in value.__all__)
        elif inspect.ismodule(value):
            yield from python_facts(value, f"{prefix}{name}.")
        elif not callable(value):
            yield f"python {prefix}{name} exists"
        else:
            yield from _signature_facts(prefix + name, value)
            for method, member in _public_methods(value).items():
                yield from _signature_facts(f"{prefix}{name}.{method}", member)


def recorded_facts() -> list[str]:
    return RECORD.read_text().splitlines()


def main() -> None:
    argparse.ArgumentParser(prog="python -m tools.interface", description=__doc__).parse_args()
    known = set(recorded_facts())
    new = [fact for fact in (*c_facts(HEADER), *python_facts(load_package())) if fact not in known]
    with open(RECORD, "a") as record:
        record.writelines(f"{fact}\n" for fact in new)
    print(f"added {len(new)} lines to {RECORD.relative_to(ROOT)}")


if __name__ == "__main__":
    run_tool(main)
