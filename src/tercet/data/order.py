"""The order in which a run takes its rows."""

import itertools
from collections.abc import Iterator

import numpy as np


def batches(rows: int, size: int, seed: int, total: int) -> Iterator[list[int]]:
    """Indices of `total` rows, `size` at a time, from one shuffled pass after another."""
    passes = (np.random.default_rng([seed, epoch]).permutation(rows).tolist() for epoch in itertools.count())
    stream = itertools.islice(itertools.chain.from_iterable(passes), total)
    while batch := list(itertools.islice(stream, size)):
        yield batch
