"""Writes docs/reference.md from the signatures: `python -m tests.support.reference_page`."""

import inspect
from importlib import import_module

from .processes import ROOT
from .released import PUBLIC

PAGE = ROOT / "docs/reference.md"
_INTRODUCTION = """# Reference

Every public name, with its arguments. `python -m tests.support.reference_page` writes this page
from the code, and a test compares the two.
"""
_MADE_BY_US = "CompiledModel", "QuantizedTable"


def _call(name, value):
    is_called = not inspect.isclass(value) or not (
        name in _MADE_BY_US or issubclass(value, Warning)
    )
    if not is_called or name.endswith("Attrs"):
        return f"`{name}`"
    plain = [
        x.replace(annotation=x.empty)
        for x in inspect.signature(value).parameters.values()
        if x.name != "self"
    ]
    return f"`{name}{inspect.Signature(plain)}`"


def _rows(name, value):
    summary = " ".join((inspect.getdoc(value) or "").partition("\n\n")[0].split())
    yield f"| {_call(name, value)} | {summary} |"
    is_ours = inspect.isclass(value) and name in (*_MADE_BY_US, "Segments")
    for member, function in vars(value).items() if is_ours else ():
        if not member.startswith("_") and member != "parts_beside":
            if isinstance(function, property) or hasattr(function, "attrname"):
                yield f"| `{name}.{member}` | {inspect.getdoc(function) or ''} |"
            elif callable(method := getattr(value, member)):
                yield from _rows(f"{name}.{member}", method)


def text():
    parts = [_INTRODUCTION]
    for package in (*PUBLIC, "takeput.pytorch.backend"):
        module = import_module(package)
        members = {name: getattr(module, name) for name in module.__all__}
        shown = {name: x for name, x in members.items() if not inspect.ismodule(x)}
        note = ""
        if package == "relay_ops":
            shown = {
                name: x for name, x in shown.items() if not hasattr(import_module("topi"), name)
            }
            note = (
                "It also has `expression` and each operator of `topi`, with the same arguments.\n\n"
            )
        rows = "\n".join(row for pair in shown.items() for row in _rows(*pair))
        parts.append(f"## `{package}`\n\n{note}| Name | What it does |\n|---|---|\n{rows}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(text())
