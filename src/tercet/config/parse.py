"""From a command line and a YAML file to a config."""

import argparse
import difflib
import json
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar, get_origin

import tyro
import yaml

from tercet.config.errors import UsageError

Config = TypeVar("Config")


def parse(kind: type[Config], arguments: list[str], program: str, speak: bool = True) -> Config:
    """`--config FILE` becomes leading flags, so a file gets the same checks as flags do, and a flag beats it."""
    finder = argparse.ArgumentParser(prog=program, add_help=False, allow_abbrev=False)
    finder.add_argument("--config", action="append", default=[], type=Path, metavar="FILE.yaml")
    found, arguments = finder.parse_known_args(arguments)
    leading = [flag for path in found.config for flag in _flags_from(path, kind)]
    return tyro.cli(
        kind,
        args=leading + arguments,
        prog=program,
        description=f"{kind.__doc__}\n\n--config FILE.yaml gives the same keys as the flags; a flag beats the file.",
        use_underscores=True,
        console_outputs=speak,
    )


def _flags_from(path: Path, kind: Any) -> list[str]:
    try:
        settings = yaml.safe_load(path.read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read --config {path}: {error}\nCheck the path and the YAML.") from error
    if not isinstance(settings, dict):
        raise UsageError(f"--config {path} holds no settings. Write one `key: value` per line.")
    types = {field.name: field.type for field in fields(kind)}
    flags = []
    for key, value in settings.items():
        if key not in types:
            close = difflib.get_close_matches(str(key), types, n=1)
            cure = f"Did you mean {close[0]}?" if close else "See --help for the keys."
            raise UsageError(f"--config {path} has an unknown key, {key}. {cure}")
        if value is not None:
            flags += _flag(key, value, types[key])
    return flags


def _flag(key: str, value: Any, expected: Any) -> list[str]:
    if expected is bool and isinstance(value, bool):
        return [f"--{key}" if value else f"--no_{key}"]
    if isinstance(value, list) and get_origin(expected) is tuple:
        return [f"--{key}", *map(str, value)]
    if isinstance(value, list):  # `data_split: [2, 4, 4]`
        value = ",".join(map(str, value))
    return [f"--{key}={json.dumps(value) if isinstance(value, bool | dict) else value}"]
