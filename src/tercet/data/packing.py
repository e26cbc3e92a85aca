"""Packed batches: one flat row of tokens with sequence bounds, and no padding."""

import heapq
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch


class Tokens(NamedTuple):
    """One sequence, and the positions at which the model's output is wanted."""

    ids: np.ndarray
    reads: np.ndarray


Row = tuple[Tokens, ...]
"""Sequences that travel together, such as a preference pair. A start that they share is computed once."""


@dataclass(frozen=True)
class PackedBatch:
    tokens: torch.Tensor
    """[stored tokens]"""
    positions: torch.Tensor
    """[stored tokens]: each token's position in its sequence."""
    lengths: list[int]
    """Of the whole sequences."""
    bounds: torch.Tensor
    """[sequences + 1], int32: where the whole sequences begin, laid end to end."""
    reads: torch.Tensor
    """[reads]: indices of stored tokens."""
    labels: torch.Tensor
    """[reads]: the token after each read, or any token after a sequence's last."""
    expand: torch.Tensor | None = None
    """[whole tokens]: each one's index among the stored tokens. None if nothing is shared."""
    contract: torch.Tensor | None = None
    """[stored tokens]: each one's first index among the whole tokens."""


def pack(rows: Sequence[Row], device: torch.device) -> PackedBatch:
    tokens, positions, expand, contract, reads, labels, lengths = [], [], [], [], [], [], []
    stored = whole = 0
    for row in rows:
        row_start = stored
        for sequence, shared in zip(row, _shared_lengths(row), strict=True):
            own = np.arange(shared, len(sequence.ids))
            index = np.concatenate([row_start + np.arange(shared), stored + own - shared])
            tokens.append(sequence.ids[shared:])
            positions.append(own)
            expand.append(index)
            contract.append(whole + own)
            reads.append(index[sequence.reads])
            labels.append(sequence.ids.take(sequence.reads + 1, mode="clip"))
            lengths.append(len(sequence.ids))
            stored, whole = stored + len(own), whole + len(sequence.ids)

    def joined(parts: list[np.ndarray]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(parts, dtype=np.int64)).to(device)

    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    sharing = (joined(expand), joined(contract)) if stored < whole else (None, None)
    return PackedBatch(joined(tokens), joined(positions), lengths, bounds, joined(reads), joined(labels), *sharing)


def _shared_lengths(row: Row) -> list[int]:
    """How many leading tokens each sequence takes from the row's first."""
    lengths = [0]
    for sequence in row[1:]:
        length = min(len(sequence.ids), len(row[0].ids))
        differences = np.flatnonzero(sequence.ids[:length] != row[0].ids[:length])
        lengths.append(int(differences[0]) if len(differences) else length)
    return lengths


def token_count(rows: Sequence[Row]) -> int:
    return sum(len(sequence.ids) for row in rows for sequence in row)


def read_count(row: Row) -> int:
    return sum(len(sequence.reads) for sequence in row)


def row_costs(rows: Sequence[Row], padded: bool) -> list[int]:
    """The tokens that each row adds to a forward pass, at most."""
    if padded:
        longest = max(len(sequence.ids) for row in rows for sequence in row)
        return [longest * len(row) for row in rows]
    return [token_count([row]) - sum(_shared_lengths(row)) for row in rows]


def micro_batches(costs: Sequence[int], budget: int, ranks: int) -> list[list[int]]:
    """Deals rows into evenly filled micro-batches, the same number for each rank. Some may be empty.

    Only a row that is over the budget by itself makes a micro-batch exceed it.
    """
    largest_first = sorted(range(len(costs)), key=lambda index: -costs[index])
    per_rank = max(1, math.ceil(sum(min(cost, budget) for cost in costs) / (budget * ranks)))
    while True:
        batches: list[list[int]] = [[] for _ in range(per_rank * ranks)]
        loads = [(0, number) for number in range(len(batches))]
        for index in largest_first:
            load, number = loads[0]
            if load and load + costs[index] > budget:
                break
            batches[number].append(index)
            heapq.heapreplace(loads, (load + costs[index], number))
        else:
            return [sorted(batch) for batch in batches]
        per_rank += max(1, per_rank // 10)
