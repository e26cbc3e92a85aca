"""The rows of one file. Text stays text: nothing here guesses a cell's type."""

import csv
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet

from tercet.config.errors import UsageError, first_line

Rows = Iterator[tuple[int, Any]]
"""Each row with its number, which in a file of lines is the one that an editor or a spreadsheet shows."""

MAX_ROW = 10_000_000
"""Characters."""
SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".parquet", ".arrow")
UNREAD_SUFFIXES = (".xlsx", ".xls", ".ods", ".zip", ".xz", ".bz2", ".zst", ".pkl")
BETWEEN_ROWS = re.compile(r"[\s,]*")


def kind_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, paragraphs: bool = False) -> Rows:
    """A row of plain text is a line, or with `paragraphs` what lies between blank lines."""
    kind, opener = kind_of(path), gzip.open if path.suffix.lower() == ".gz" else open
    if kind in UNREAD_SUFFIXES:
        raise UsageError(f"Tercet reads no {kind} files, such as {path}. Save it as CSV, JSON Lines or Parquet.")
    try:
        if kind in (".parquet", ".arrow"):
            with opener(path, "rb") as binary:
                yield from enumerate((row for batch in _batches(binary, kind) for row in batch.to_pylist()), 1)
            return
        # Bytes that are not UTF-8 get as far as `_lines`, which can say where they are.
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            if kind == ".txt":
                yield from _text(_lines(file, path), paragraphs)
            elif kind in (".csv", ".tsv"):
                yield from _table(_lines(file, path), path)
            else:
                is_array = file.read(4096).lstrip().startswith("[")
                file.seek(0)
                yield from _array(file, path) if is_array else _json_lines(_lines(file, path), path)
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        raise UsageError(f"Cannot read {path}: {first_line(error)}. Check that it is whole.") from error


def _batches(file: Any, kind: str) -> Iterator[pa.RecordBatch]:
    return pyarrow.parquet.ParquetFile(file).iter_batches(1000) if kind == ".parquet" else pa.ipc.open_stream(file)


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW + 1), ""), 1):
        if len(line) > MAX_ROW:
            raise UsageError(f"{path}, line {number}, is over the limit of {MAX_ROW:,} characters. Cut it.")
        _require_utf8(line, path, number)
        yield line.lstrip("\ufeff")  # files joined with `cat` keep their byte-order marks


def _require_utf8(text: str, path: Path, line: int) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line += text.count("\n", 0, error.start)
        raise UsageError(f"{path}, line {line}, is not UTF-8. Save the file in UTF-8.") from error


def _text(lines: Iterator[str], paragraphs: bool) -> Rows:
    rows = ((number, line.removesuffix("\n")) for number, line in enumerate(lines, 1))
    for _, group in itertools.groupby(rows, lambda row: bool(row[1].strip()) if paragraphs else row[0]):
        numbers, texts = zip(*group, strict=True)
        yield numbers[0], {"text": "\n".join(texts)}


def _json_lines(lines: Iterator[str], path: Path) -> Rows:
    for number, line in enumerate(lines, 1):
        try:
            yield number, json.loads(line.rstrip()) if line.strip() else {}
        except (ValueError, RecursionError) as error:
            raise _not_json(path, number, error) from error


def _array(file: IO[str], path: Path) -> Rows:
    """Holds only a window of the text, which always has room for a row."""
    text, start, line, decoder = "", 0, 1, json.JSONDecoder()
    ended = False
    for number in itertools.count(1):
        if not ended and len(text) - start < MAX_ROW:
            more, line = file.read(2 * MAX_ROW), line + text.count("\n", 0, start)
            text, start, ended = text[start:] + more, 0, len(more) < 2 * MAX_ROW
            _require_utf8(text, path, line)
        start = BETWEEN_ROWS.match(text, text.index("[") + 1 if number == 1 else start).end()  # type: ignore[union-attr]
        if text.startswith("]", start) and ended and not text[start + 1 :].strip():
            return
        try:
            row, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            if ended or not str(error).startswith("Unterminated"):
                raise _not_json(path, line, error) from error
            row, end = None, len(text) + MAX_ROW
        if end - start > MAX_ROW:
            raise UsageError(f"{path}, row {number}, is over the limit of {MAX_ROW:,} characters. Cut it.")
        start = end
        yield number, row


def _not_json(path: Path, line: int, error: Exception) -> UsageError:
    where, cause = f"line {line}", first_line(error)
    if isinstance(error, json.JSONDecodeError):
        where, cause = f"line {line + error.lineno - 1}, column {error.colno}", error.msg
    return UsageError(
        f"{path}, {where}, is not valid JSON: {cause}. Write one JSON object per line, or one array of objects."
    )


def _table(lines: Iterator[str], path: Path) -> Rows:
    # Excel reads a first line such as `sep=;` as a hint, and some programs write one for it.
    filled = ((n, line) for n, line in enumerate(lines) if line.strip(",;\t\n ") not in ("", "sep="))
    number, top = next(filled, (0, ""))
    delimiter = max("\t,;" if kind_of(path) == ".tsv" else ",;\t", key=top.count)
    # A space that opens a cell is part of it, unless the header shows that it was typed after every comma.
    spaced = 0 < top.count(f"{delimiter} ") == top.count(delimiter)
    csv.field_size_limit(MAX_ROW)
    reader = csv.reader(itertools.chain([top], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    try:
        for cells in reader:
            number += 1
            if not header:
                names = [cell.strip().lower() for cell in cells if cell.strip()]
                header = cells[: max((n for n, cell in enumerate(cells, 1) if cell.strip()), default=0)]
                if twice := [name for name in names if names.count(name) > 1]:
                    raise UsageError(f"{path} has two columns named {twice[0]!r}. Rename one, or add a header.")
            elif any(cell.strip() for cell in cells[len(header) :]):
                raise UsageError(
                    f"{path}, row {number}, has {len(cells)} cells, and the header has {len(header)}. Put a cell that "
                    f"holds {delimiter!r} in quotes, and remove any title above the header."
                )
            elif delimiter == "\t" and _are_whole_rows("\t".join(cells).split("\n"), len(header)):
                raise _stray_quote(path, number, "a quoted cell takes in whole rows")
            elif cells[: len(header)] == header or not any(cells):
                yield number, {}
            else:
                pairs = itertools.zip_longest(header, cells[: len(header)], fillvalue="")
                yield number, {name: cell for name, cell in pairs if name.strip()}
    except csv.Error as error:
        raise _stray_quote(path, number + 1, str(error)) from error


def _are_whole_rows(lines: list[str], columns: int) -> bool:
    """Many who write tabs quote nothing. Then a cell that opens with a quote runs on to one that ends with one."""
    return len(lines) > 1 and columns > 1 and all(line.count("\t") == columns - 1 for line in lines)


def _stray_quote(path: Path, row: int, cause: str) -> UsageError:
    return UsageError(
        f"{path}, row {row}, has a stray or unclosed quote, or is too long ({cause}). "
        'Put the cell in quotes, and write each quote in it as "".'
    )
