"""From a command line and a YAML file to a config."""

import argparse
import difflib
import json
import os
from collections.abc import Iterable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar, get_origin

import tyro
import yaml

from tercet.config import deepspeed_chat
from tercet.config.base import StepConfig
from tercet.config.errors import UsageError

Config = TypeVar("Config")
PATH_FLAGS = ("_path", "_dir", "_fn", "_dataset_name", "deepspeed_config")


def parse(kind: type[Config], arguments: list[str], program: str, speak: bool = True) -> Config:
    """`--config FILE` becomes leading flags, so a file gets the same checks as flags do, and a flag beats it."""
    types = {field.name: field.type for field in fields(kind)}  # type: ignore[arg-type]
    files, arguments = take_files(arguments, program)
    given = _names(arguments)
    for name in given:
        if get_origin(types.get(name)) is tuple and given.count(name) > 1:
            raise UsageError(f"--{name} is given twice, and the second would replace the first. Write --{name} A B.")
    keys = types | deepspeed_chat.flag_types(kind)
    leading = [flag for path in files for flag in flags_from(path, keys)]
    inherited, arguments = deepspeed_chat.take_flags(kind, leading + arguments)
    config = tyro.cli(
        kind,
        args=arguments,
        prog=program,
        description=f"{kind.__doc__} --config FILE.yaml gives the same keys as the flags; a flag beats the file.",
        use_underscores=True,
        console_outputs=speak,
    )
    if inherited and isinstance(config, StepConfig):
        config, notes = deepspeed_chat.apply(config, inherited, _names(arguments))
        for topic, text in notes if speak and os.environ.get("RANK", "0") == "0" else ():
            print(f"{topic:<10}{text}", flush=True)
    paths = {name: _expanded(getattr(config, name)) for name in types if name.endswith(PATH_FLAGS)}
    return replace(config, **paths)  # type: ignore[type-var]


def take_files(arguments: list[str], program: str) -> tuple[list[Path], list[str]]:
    """Those of --config, and the other arguments."""
    finder = argparse.ArgumentParser(prog=program, add_help=False, allow_abbrev=False)
    finder.add_argument("--config", action="append", default=[], type=Path, metavar="FILE.yaml")
    found, others = finder.parse_known_args(arguments)
    return found.config, others


def suggestion(name: str, known: Iterable[str]) -> str:
    return "".join(f"Did you mean {close}?" for close in difflib.get_close_matches(name, known, n=1))


def refuse_repeats(node: Any, path: Path, where: str = "") -> None:
    """YAML itself would keep the last of a mapping's repeated keys."""
    keys = [key.value for key, _ in node.value] if node else []
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise UsageError(f"--config {path} sets {twice[0]} twice{where}. Keep one.")


def _names(arguments: list[str]) -> list[str]:
    return [argument[2:].partition("=")[0].replace("-", "_") for argument in arguments if argument.startswith("--")]


def _expanded(value: Any) -> Any:
    """The shell expands `~` neither in a file nor after `=`."""
    if isinstance(value, tuple):
        return tuple(map(_expanded, value))
    # Not through a Path, which would turn ./name into a hub name.
    return os.path.expanduser(value) if isinstance(value, str) else value  # noqa: PTH111


def flags_from(path: Path, types: dict[str, Any]) -> list[str]:
    try:
        text = path.read_bytes()
        settings = yaml.safe_load(text) or {}
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read --config {path}: {error}\nCheck the path and the YAML.") from error
    if not isinstance(settings, dict):
        raise UsageError(f"--config {path} holds no settings. Write one `key: value` per line.")
    refuse_repeats(yaml.compose(text), path)
    flags = []
    for key, value in settings.items():
        if key not in types:
            cure = suggestion(str(key), types) or "See --help for the keys."
            raise UsageError(f"--config {path} has an unknown key, {key}. {cure}")
        if value is not None:
            flags += as_flag(key, value, types[key])
    return flags


def as_flag(key: str, value: Any, expected: Any) -> list[str]:
    if expected is bool and isinstance(value, bool):
        return [f"--{key}" if value else f"--no_{key}"]
    if isinstance(value, list) and get_origin(expected) is tuple:
        return [f"--{key}", *map(str, value)]
    if isinstance(value, list):  # `data_split: [2, 4, 4]`
        value = ",".join(map(str, value))
    return [f"--{key}={json.dumps(value, default=str) if isinstance(value, bool | dict) else value}"]
