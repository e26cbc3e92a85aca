"""Writes docs/flags.md from the config dataclasses. Run it after changing a flag; a test checks that you have."""

import ast
import inspect
import itertools
import json
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Annotated, Literal, get_args, get_origin

from tyro.conf import Positional, Suppress

from tercet.cli import COMMANDS
from tercet.config.base import StepConfig
from tercet.config.supervised import SupervisedConfig
from tercet.config.tools import GenerationConfig, ScoringConfig, ToolConfig

PAGE = Path(__file__).resolve().parents[1] / "docs" / "flags.md"
OPENING = """\
# Flags

`tercet COMMAND --help` gives the same, and `--config FILE.yaml` takes the flags' names as keys. A switch is turned off
with `no_`, as in `--no_enable_tensorboard`. `python scripts/flag_reference.py` writes this page from the code.
"""
# Flags that several commands have are listed once, under these titles.
SHARED = {
    StepConfig: "Every training step",
    SupervisedConfig: "Steps 1 and 2 and DPO",
    ToolConfig: "Every tool that loads a model",
    GenerationConfig: "Tools that generate",
    ScoringConfig: "Tools that score",
}
VALUES = {bool: "switch", int: "integer", float: "number", str: "text"}


def page():
    parts = [OPENING]
    for name, (kind, _) in COMMANDS.items():
        bases = [f"[{title[0].lower()}{title[1:]}](#{anchor(title)})" for title in shared_titles(kind)]
        also = f" It also takes the flags of {' and of '.join(bases)}." if bases else ""
        parts.append(f"## tercet {name}\n\n{kind.__doc__}{also}\n\n{table(kind)}")
    parts += [f"## {title}\n\n{table(kind)}" for kind, title in SHARED.items()]
    return "\n".join(parts)


def shared_titles(kind):
    return [title for base, title in SHARED.items() if issubclass(kind, base)]


def anchor(title):
    return title.lower().replace(" ", "-")


def table(kind):
    """The flags that a class declares, or inherits from one that has no table of its own."""
    docs = {}
    for each in reversed([kind, *itertools.takewhile(lambda base: base not in (*SHARED, object), kind.__mro__[1:])]):
        docs |= docstrings(each)
    lines = ["| Flag | Value | Default | Meaning |", "|---|---|---|---|"]
    for field in fields(kind):
        marks = get_args(field.type)[1:] if get_origin(field.type) is Annotated else ()
        if field.name in docs and Suppress not in marks:
            flag = field.name.upper() if Positional in marks else f"--{field.name}"
            cells = f"`{flag}`", values(field.type), default(field.default), docs[field.name]
            lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines) + "\n"


def docstrings(kind):
    body = ast.parse(inspect.getsource(kind)).body[0].body
    return {
        node.target.id: " ".join(after.value.value.split()) if isinstance(after, ast.Expr) else ""
        for node, after in itertools.pairwise([*body, None])
        if isinstance(node, ast.AnnAssign)
    }


def values(kind):
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    if origin is tuple:
        return f"{values(arguments[0])}, one or more"
    return values(arguments[0]) if origin else VALUES[kind]


def default(value):
    if value is MISSING:
        return "required"
    if isinstance(value, bool):
        return "on" if value else "off"
    return "unset" if value in (None, (), "") else f"`{json.dumps(value).strip(chr(34))}`"


if __name__ == "__main__":
    PAGE.write_text(page())
