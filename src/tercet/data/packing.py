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

# So is a start of this many tokens that a row shares with the one before, such as the prompt of a group.
MIN_SHARED = 16
# A shared token still takes memory in attention, which is about this share of a token's in all.
SHARED_COST = 0.25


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
    before, index = np.empty(0), np.empty(0, dtype=np.int64)
    for row in rows:
        for number, sequence in enumerate(row):
            shared = shared_length(before, sequence.ids, 0 if number else MIN_SHARED)
            own, before = np.arange(shared, len(sequence.ids)), sequence.ids
            index = np.concatenate([index[:shared], stored + own - shared])
            tokens.append(sequence.ids[shared:])
            positions.append(own)
            expand.append(index)
            contract.append(whole + own)
            reads.append(index[sequence.reads])
            labels.append(sequence.ids.take(sequence.reads + 1, mode="clip"))
            lengths.append(len(sequence.ids))
            stored, whole = stored + len(own), whole + len(sequence.ids)

    # Without waiting, so that the host packs this batch while the device is still at the last.
    def joined(parts: list[np.ndarray]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(parts, dtype=np.int64)).to(device, non_blocking=True)

    bounds = joined([np.cumsum([0, *lengths])]).int()
    sharing = (joined(expand), joined(contract)) if stored < whole else (None, None)
    return PackedBatch(joined(tokens), joined(positions), lengths, bounds, joined(reads), joined(labels), *sharing)


def shared_length(first: np.ndarray, second: np.ndarray, least: int = 0) -> int:
    """Of their common start, or 0 if that is under `least`."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    length = int(differences[0]) if len(differences) else length
    return length if length >= least else 0


def token_count(rows: Sequence[Row]) -> int:
    return sum(len(sequence.ids) for row in rows for sequence in row)


def read_count(row: Row) -> int:
    return sum(len(sequence.reads) for sequence in row)


def row_costs(rows: Sequence[Row], padded: bool) -> list[int]:
    """The tokens that each row adds to a forward pass, at most."""
    if padded:
        longest = max(len(sequence.ids) for row in rows for sequence in row)
        return [longest * len(row) for row in rows]
    shared = (sum(shared_length(a.ids, b.ids) for a, b in itertools.pairwise(row)) for row in rows)
    return [token_count([row]) - count for row, count in zip(rows, shared, strict=True)]


def deal(rows: Sequence[Row], padded: bool, budget: int, ranks: int) -> list[list[int]]:
    """Micro-batches in which rows that start alike follow one another."""
    costs = row_costs(rows, padded)
    order = sorted(range(len(rows)), key=lambda index: rows[index][0].ids.astype(np.int32).tobytes())
    # Larger bundles could not be dealt out evenly.
    most = 0 if padded else min(budget, sum(costs) * (1 if ranks == 1 else SHARED_COST / ranks))
    bundles: list[list[int]] = []
    loads: list[int] = []
    for index in order:
        shared = shared_length(rows[bundles[-1][-1]][-1].ids, rows[index][0].ids, MIN_SHARED) if bundles else 0
        cost = costs[index] - int(shared * (1 - SHARED_COST))
        if shared > SHARED_COST * costs[index] and loads[-1] + cost <= most:
            bundles[-1].append(index)
            loads[-1] += cost
        else:
            bundles.append([index])
            loads.append(costs[index])
    return [[index for number in batch for index in bundles[number]] for batch in micro_batches(loads, budget, ranks)]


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
