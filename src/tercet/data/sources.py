"""Reads a source once, checking every row, into a table from which rows are then fetched as they are needed."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tercet.config.errors import UsageError
from tercet.data import named
from tercet.data.cache import Cache, Lazy, file_hash
from tercet.data.files import kind_of, read_file
from tercet.data.layouts import COLUMNS, Example, Reading, column_name, recognise
from tercet.data.locate import locate

SCHEMA = pa.schema(
    {"row": pa.large_string(), "file": pa.int32(), "number": pa.int64()}
    | dict.fromkeys(("content", "step", "held out"), pa.float64())
    | dict.fromkeys(("prompt", "chosen", "rejected"), pa.bool_())
)
"""Each row as JSON and where it is; hashes of it and, for each split, of its first user turn; which parts it has."""
NEEDED = {1: ("prompt", "chosen"), 2: ("prompt", "chosen", "rejected"), 3: ("prompt",)}


@dataclass(frozen=True, eq=False)
class Examples(Lazy[Example]):
    table: pa.Table
    key: Any
    """All on which the table's examples depend."""

    def column(self, name: str) -> np.ndarray:
        return self.table[name].to_numpy()[self.indices]


@dataclass(frozen=True)
class Source:
    name: str
    """A hub name, or an absolute path."""
    digest: str
    """A hash of the rows, whatever the files are called."""
    files: str
    """Which were taken, of a folder or a data set."""
    counts: Counter[str]
    """Of the rows that are `blank`, of each `layout NAME`, and of each column that they `have` and that is `read`."""
    train: Examples
    test: Examples

    def named(self, topic: str) -> list[str]:
        """Fit for a terminal."""
        names = (key.removeprefix(f"{topic} ") for key in self.counts if key.startswith(f"{topic} "))
        return [name if name.isprintable() else repr(name) for name in names]

    def describe(self) -> str:
        parts = [self.files] * bool(self.files)
        read = [column for column in self.named("have") if column in self.named("read")]
        parts += [f"{' and '.join(filter(None, self.named('layout')))} ({', '.join(read)})"]
        if others := [column for column in self.named("have") if column not in read]:
            parts += [f"other columns: {', '.join(others)}"]
        return "; ".join(parts + [f"{self.counts['blank']:,} blank rows skipped"] * bool(self.counts["blank"]))

    def unsuited(self, step: int) -> str | None:
        """Why no row can serve a step."""
        missing = [column for column in NEEDED[step] if not self.train.column(column).any()]
        if not missing or (step == 1 and "plain text" in self.named("layout")):
            return None
        wanted = ", ".join(NEEDED[step]) + {1: " (or messages, or text)", 2: "", 3: " (or messages)"}[step]
        is_table = missing[0] == "prompt" and kind_of(Path(self.name)) in (".csv", ".tsv")
        return (
            f"has no `{missing[0]}` in any row. Its columns are {', '.join(self.named('have'))}, and step {step} "
            f"needs {wanted}. Add or rename the column, or give its name with --data_columns {missing[0]}=NAME"
        ) + ". A table's first row must be its header, with no title above" * is_table


def read_source(name: str, columns: Sequence[str] = (), cache: Cache | None = None, paragraphs: bool = False) -> Source:
    """`columns` is --data_columns."""
    (train_files, test_files, note), renamed = locate(name), _parse_columns(columns)
    (train, counts), (test, more) = (
        _read_split(name, files, renamed, cache or Cache(), paragraphs) for files in (train_files, test_files)
    )
    if not train:
        raise UsageError(f"{name} has no rows. Give a file with at least one.")
    digest = hashlib.sha256(train.column("content").tobytes() + test.column("content").tobytes()).hexdigest()
    whole_name = str(Path(name).resolve()) if Path(name).exists() else name
    return Source(whole_name, digest, note, counts + more, train, test)


def check_columns(columns: Sequence[str], sources: list[Source]) -> None:
    """A name that only some of the sources have is in order."""
    have = dict.fromkeys(column for source in sources for column in source.named("have"))
    for ours, theirs in _parse_columns(columns).items():
        if theirs not in map(column_name, have):
            raise UsageError(f"--data_columns {ours}={theirs} names none of the columns, which are {', '.join(have)}.")


def _parse_columns(columns: Sequence[str]) -> dict[str, str]:
    """For each of our columns that is given, the user's name, spelt as layouts compare names."""
    renamed = {}
    for pair in (part for each in columns for part in (each.split(",") if each.count("=") > 1 else [each])):
        ours, _, theirs = map(column_name, pair.partition("="))
        if ours not in COLUMNS or not theirs:
            raise UsageError(f"--data_columns has {pair!r}. Write ROLE=COLUMN, with a role of {', '.join(COLUMNS)}.")
        renamed[ours] = theirs
    return renamed


def _read_split(
    name: str, files: list[Path], renamed: dict[str, str], cache: Cache, paragraphs: bool
) -> tuple[Examples, Counter[str]]:
    known = named.known_name(name)

    def reading(file: int, number: int, row: Any) -> Reading | None:
        place = f"{name if kind_of(files[file]) == '.arrow' and len(files) == 1 else files[file]}, row {number}"
        return recognise(named.adapted(known, row, place) if known else row, place, renamed)

    def work(chunk: list[tuple[int, int, Any]]) -> tuple[list[dict[str, Any]], Counter[str]]:
        rows, counts = [], Counter[str]()
        for file, number, row in chunk:
            if not (found := reading(file, number, row)):
                counts["blank"] += 1
                continue
            text, example = json.dumps(row, default=str), found.example.up_to_last_answer()
            counts.update([f"layout {found.layout}", *(f"read {key}" for key in found.keys)])
            counts.update(f"have {key}" for key in (found.example.row if known else row))
            # A row with an empty prompt stands alone.
            first = " ".join("".join(example.questions[:1]).split())
            first = first or repr((example.chosen, example.rejected, example.questions))
            hashes = {"content": _uniform(text), **{use: _uniform(f"{use}\n{first}") for use in ("step", "held out")}}
            parts = {"prompt": found.example.prompt is not None, "chosen": example.chosen is not None}
            rows.append({"row": text, "file": file, "number": number, "rejected": bool(example.rejected)})
            rows[-1] |= hashes | parts
        return rows, counts

    def get(index: int) -> Example:
        file, number, text = (column[index].as_py() for column in stored)
        return reading(file, number, json.loads(text)).example  # type: ignore[union-attr]

    try:
        key = [[(kind_of(path), file_hash(path)) for path in files], renamed, known, paragraphs]
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from error
    inputs = ((file, *numbered) for file, path in enumerate(files) for numbered in read_file(path, paragraphs))
    table, counts = cache.table(key, SCHEMA, work, inputs, lambda item: len(str(item)))
    stored = table["file"], table["number"], table["row"]
    return Examples(get, np.arange(len(table)), table, key), counts


def _uniform(text: str) -> float:
    """In [0, 1)."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6]) / 2**48
