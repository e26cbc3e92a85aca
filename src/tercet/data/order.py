"""The order in which a run takes its rows."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np

Item = TypeVar("Item")


def shuffled_passes(rows: int, seed: int) -> Iterator[int]:
    for epoch in itertools.count():
        yield from np.random.default_rng([seed, epoch]).permutation(rows).tolist()


def evenly_spaced(items: Sequence[Item], most: int) -> list[Item]:
    count = min(most, len(items))
    return [items[n * len(items) // count] for n in range(count)]


def batches(rows: int, size: int, seed: int, total: int, start: int = 0) -> Iterator[list[int]]:
    """Indices of `total` rows, `size` at a time, but for the first `start`."""
    stream = itertools.islice(shuffled_passes(rows, seed), start, total)
    while batch := list(itertools.islice(stream, size)):
        yield batch
