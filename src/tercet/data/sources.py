"""Reads the rows of a file or a hub data set."""

import gzip
import hashlib
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tercet.config.errors import UsageError, first_line
from tercet.data.layouts import Example, column_roles, read_row

JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
OTHER_SUFFIXES = {".csv", ".tsv", ".parquet", ".arrow", ".txt", ".xlsx", ".zip", ".xz", ".bz2", ".zst"}

Rows = Iterator[tuple[str, Any]]
"""Each row with the words that lead a person to it."""


@dataclass(frozen=True)
class Source:
    name: str
    """A hub name, or a file's absolute path."""
    digest: str
    """A hash of the rows, whatever the file is called."""
    columns: dict[str, bool]
    """Whether each is part of the conversation."""
    train: list[Example]
    test: list[Example]


def read_source(name: str) -> Source:
    columns: dict[str, bool] = {}
    examples: dict[str, list[Example]] = {"train": [], "test": []}
    digest = hashlib.sha256()
    for split, rows in read_splits(name).items():
        for place, row in rows:
            if example := read_row(row, place):
                read = column_roles(row).values()
                columns |= {key: key in read for key in row}
                examples[split].append(example)
                digest.update(ascii(row).encode())
    if not examples["train"]:
        raise UsageError(f"{name} has no rows. Give a file with at least one.")
    return Source(str(Path(name).resolve()) if Path(name).exists() else name, digest.hexdigest(), columns, **examples)


def read_splits(name: str, plain_text: bool = False) -> dict[str, Rows]:
    """`train`, and `test` if there is one. With `plain_text`, a .txt file is taken too, with a row per paragraph."""
    return {"train": _file_rows(Path(name), plain_text)} if Path(name).is_file() else _hub_rows(name)


def _file_rows(path: Path, plain_text: bool) -> Rows:
    kinds = set() if path.suffix in JSON_SUFFIXES else {suffix.lower() for suffix in path.suffixes[-2:]}
    plain_text = plain_text and ".txt" in kinds
    if kinds & OTHER_SUFFIXES and not plain_text:
        raise UsageError(f"{path} is not JSON. Save it as JSON or JSON Lines.")
    try:
        with (gzip.open if ".gz" in kinds else open)(path, "rt", encoding="utf-8-sig") as file:
            text = file.read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}, is not UTF-8. Save the file in UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Cannot read {path}: {error}. Check that it is whole.") from error
    if plain_text:
        yield from ((f"{path}, paragraph {n}", part) for n, part in enumerate(text.split("\n\n"), 1))
    elif text.lstrip().startswith("["):
        yield from ((f"{path}, row {n}", row) for n, row in enumerate(_json(text, path, 1), 1))
    else:  # files joined with `cat` keep their byte-order marks
        lines = enumerate((line.lstrip("\ufeff") for line in text.split("\n")), 1)
        yield from ((f"{path}, row {n}", _json(line, path, n)) for n, line in lines if line.strip())


def _json(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{path}, line {line + error.lineno - 1}, column {error.colno}, is not valid JSON: {error.msg}. "
            "Write one JSON object per line, or one array of objects."
        ) from error


def _hub_rows(name: str) -> dict[str, Rows]:
    """`name` may end in `:CONFIGURATION`."""
    path = Path(name.rsplit(":", 1)[0])
    looks_like_file = name.startswith((".", "/", "~")) or {*path.suffixes} & (JSON_SUFFIXES | OTHER_SUFFIXES)
    if not path.is_dir() and (looks_like_file or len(path.parts) > 2):
        raise UsageError(f"There is no file {name} (the working folder is {Path.cwd()}). Check the path.")
    import datasets  # takes a second, and files do not need it

    try:
        splits = datasets.load_dataset(*name.rsplit(":", 1))
    except Exception as error:  # the hub, the network and each file format raise their own kinds
        raise UsageError(
            f"{name} is not a file, and cannot be loaded as a data set: {first_line(error)}. Check the path or name."
        ) from error
    if "train" not in splits and len(splits) > 1:
        raise UsageError(f"{name} has no train split, only {', '.join(splits)}. Save the one you want as JSON Lines.")

    def rows(split: str) -> Rows:
        return ((f"{name}, {split} row {n}", row) for n, row in enumerate(splits[split], 1))

    if len(splits) == 1:
        return {"train": rows(next(iter(splits)))}
    held_out = next((split for split in ("test", "validation") if split in splits), None)
    return {"train": rows("train")} | ({"test": rows(held_out)} if held_out else {})
