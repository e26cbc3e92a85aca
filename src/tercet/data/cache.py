"""Tables that are made once, in parallel, and then mapped into memory by every process that needs them."""

import bisect
import itertools
import json
import multiprocessing
import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import xxhash
from filelock import FileLock
from huggingface_hub.constants import HF_ASSETS_CACHE

from tercet.config.errors import UsageError

Item = TypeVar("Item")
Work = Callable[[list[Any]], tuple[list[dict[str, Any]], Counter[str]]]
"""From a chunk of inputs to rows of a table, and counts that are added up over the chunks."""

CHUNK_ROWS, CHUNK_BYTES = 1000, 2**21
MAX_WORKERS = 16


@dataclass(frozen=True, eq=False)
class Lazy(Sequence[Item]):
    """A sequence whose items are made when they are asked for. A slice or an array picks a part of it."""

    get: Callable[[int], Item]
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Item]:
        return map(self.get, map(int, self.indices))

    def __getitem__(self, which: Any) -> Any:
        if isinstance(which, slice | np.ndarray):
            return replace(self, indices=self.indices[which])
        return self.get(int(self.indices[which]))


def chained(parts: Sequence[Sequence[Item]]) -> Lazy[Item]:
    starts = [0, *itertools.accumulate(map(len, parts))]

    def get(index: int) -> Item:
        part = bisect.bisect(starts, index) - 1
        return parts[part][index - starts[part]]

    return Lazy(get, np.arange(starts[-1]))


def file_hash(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(2**22):
            digest.update(block)
    return digest.hexdigest()


@dataclass(frozen=True)
class Cache:
    folder: str | None = None
    workers: int | None = None

    def table(
        self, key: Any, schema: pa.Schema, work: Work, inputs: Iterable[Any], size: Callable[[Any], int]
    ) -> tuple[pa.Table, Counter[str]]:
        """`key` holds all on which the table depends, but for this package's code, which is added here."""
        code = [file_hash(file) for file in sorted(Path(__file__).parent.glob("*.py"))]
        folder = Path(self.folder or Path(HF_ASSETS_CACHE, "tercet"))
        path = folder / f"{xxhash.xxh3_128_hexdigest(json.dumps([key, code], default=str).encode())}.arrow"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds the user's text
            if not path.exists():
                with FileLock(path.with_suffix(".lock")):  # one rank works, and the others wait for its table
                    if not path.exists():
                        self._write(path, schema, work, _chunks(inputs, size))
            reader = pa.ipc.open_file(pa.memory_map(str(path)))
            batches = [reader.get_batch_with_custom_metadata(n) for n in range(reader.num_record_batches)]
        except OSError as error:
            raise UsageError(f"Cannot keep the data cache in {folder}: {error}. Give a --data_output_path.") from error
        except pa.ArrowInvalid as error:
            raise UsageError(f"The cache file {path} is damaged. Delete it.") from error
        counts: Counter[str] = Counter()
        for _, metadata in batches:
            counts.update(json.loads(metadata["counts"]))
        return pa.Table.from_batches([batch for batch, _ in batches], schema), counts

    def _write(self, path: Path, schema: pa.Schema, work: Work, chunks: Iterator[list[Any]]) -> None:
        def as_batch(chunk: list[Any]) -> tuple[pa.RecordBatch, str]:
            rows, counts = work(chunk)
            return pa.RecordBatch.from_pylist(rows, schema), json.dumps(counts)

        partial = path.with_suffix(".partial")
        try:
            with partial.open("wb") as file:
                with pa.ipc.new_file(file, schema) as writer:
                    for batch, counts in self._map(as_batch, chunks):
                        writer.write_batch(batch, custom_metadata={"counts": counts})
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _map(self, function: Callable[[list[Any]], Item], chunks: Iterator[list[Any]]) -> Iterator[Item]:
        """In order, and with few chunks in memory."""
        workers = self.workers or min(len(os.sched_getaffinity(0)), MAX_WORKERS)
        first = list(itertools.islice(chunks, 2))
        if workers == 1 or len(first) < 2:
            yield from map(function, itertools.chain(first, chunks))
            return
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads do not survive a fork, and it warns
        # A forked worker inherits the function, and so neither imports the libraries again nor copies the tables.
        with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _adopt, (function,)) as pool:
            running: deque[Any] = deque()
            for chunk in itertools.chain(first, chunks):
                running.append(pool.submit(_call, chunk))
                if len(running) > 2 * workers:
                    yield running.popleft().result()
            yield from (future.result() for future in running)


def _chunks(inputs: Iterable[Any], size: Callable[[Any], int]) -> Iterator[list[Any]]:
    chunk, total = [], 0
    for item in inputs:
        chunk.append(item)
        total += size(item)
        if len(chunk) == CHUNK_ROWS or total >= CHUNK_BYTES:
            yield chunk
            chunk, total = [], 0
    if chunk:
        yield chunk


_function: Callable[[Any], Any]


def _adopt(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function

    def follow_parent() -> None:  # an orphan would wait for work for ever, and keep the table's lock
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def _call(chunk: list[Any]) -> Any:
    return _function(chunk)
