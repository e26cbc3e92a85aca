"""Which rows a step trains on, and which it holds out.

A row's side of every split is a hash of its first user turn. So it depends on no seed and on no order of rows,
and one prompt's rows stay together, also across files.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tercet.config.base import StepConfig
from tercet.config.errors import UsageError
from tercet.data.cache import Cache, Lazy, chained
from tercet.data.layouts import Example
from tercet.data.sources import Examples, Source, check_columns, read_source
from tercet.runtime.manifest import Share

PAIR_WEIGHTS = [2.0, 4.0, 4.0]
HELD_OUT_SHARE = 0.05
MAX_HELD_OUT_PROMPTS = 512


@dataclass
class Selection:
    train_parts: list[Examples] = field(default_factory=list)
    """One for each source, in the order of the flags."""
    held_out_parts: list[Examples] = field(default_factory=list)
    shares: list[Share] = field(default_factory=list)
    digests: list[str] = field(default_factory=list)
    notes: list[tuple[str, str]] = field(default_factory=list)
    """Lines of the plan."""

    @property
    def train(self) -> Lazy[Example]:
        return chained(self.train_parts)

    @property
    def held_out(self) -> Lazy[Example]:
        return chained(self.held_out_parts)


def cache_of(config: StepConfig) -> Cache:
    return Cache(config.data_output_path, config.preprocessing_num_workers)


def read_sources(config: StepConfig, names: Sequence[str]) -> dict[str, Source]:
    """Each must suit the step."""
    sources = {name: read_source(name, config.data_columns, cache_of(config)) for name in names}
    check_columns(config.data_columns, list(sources.values()))
    for name, source in sources.items():
        if reason := source.unsuited(config.number):
            raise UsageError(f"{name} {reason}.")
    return sources


def select_rows(config: StepConfig, earlier: list[Share]) -> Selection:
    selection, uncut = Selection(), getattr(config, "sft_only_data_path", ())
    names = [*config.data_path, *uncut, *config.eval_data_path]
    sources = read_sources(config, names)
    selection.digests = [sources[name].digest for name in names]

    for number, name in enumerate([*config.data_path, *uncut]):
        source = sources[name]
        rows, held_out = (source.train, source.test[:0]) if config.eval_data_path else hold_out(source)
        used = [share for share in earlier if share.is_of(source.name, source.digest)]
        start, end = _bounds(config, source, bool(used)) if number < len(config.data_path) else (0.0, 1.0)
        taken = rows[(start <= rows.column("step")) & (rows.column("step") < end)]
        selection.train_parts.append(taken)
        selection.held_out_parts.append(held_out)
        holds_out = bool(source.test) or not config.eval_data_path
        selection.shares.append(Share(config.name, source.name, source.digest, start, end, holds_out))
        note = f"{name}: {len(taken):,} of {len(source.train):,} rows"
        note += f" (--data_split {config.whole_split} gives this step all)" * (end - start < 1)
        note += f", {len(held_out):,} held out" if held_out else ""
        selection.notes += [("data", note), ("", source.describe())]
        if steps := sorted({other.step for other in used if other.start < end and start < other.end}):
            overlap = f"this share of {name} overlaps what {' and '.join(steps)} trained on"
            selection.notes.append(("warning", f"{overlap}; give every step the same --data_split"))
    if not selection.train:
        raise UsageError(
            f"Step {config.number}'s share of {', '.join(config.data_path)} is empty under "
            f"--data_split {config.data_split or '2,4,4'}. Add rows, or give this step all of them with "
            f"--data_split {config.whole_split}."
        )

    given = [part for name in config.eval_data_path for part in (sources[name].train, sources[name].test)]
    selection.held_out_parts += given
    trained_on = np.concatenate([part.column("step") for part in selection.train_parts])
    if seen := sum(int(np.isin(part.column("step"), trained_on).sum()) for part in given):
        selection.notes.append(("warning", f"{seen:,} rows of --eval_data_path have a prompt that is also trained on"))
    return selection


def hold_out(source: Source) -> tuple[Examples, Examples]:
    """Taken before the steps get their shares, so that no step trains on what another holds out."""
    if source.test:
        return source.train, source.test
    rows, hashes = source.train, source.train.column("held out")
    prompts = np.unique(hashes)
    count = min(max(1, round(HELD_OUT_SHARE * len(prompts))), MAX_HELD_OUT_PROMPTS, len(prompts) - 1)
    return rows[hashes >= prompts[count]], rows[hashes < prompts[count]]


def _bounds(config: StepConfig, source: Source, is_used: bool) -> tuple[float, float]:
    weights = config.split_weights()
    if weights is None and source.train.column("rejected").mean() > 0.5 and (config.number < 3 or is_used):
        weights = PAIR_WEIGHTS
    if not weights:
        return 0.0, 1.0
    return sum(weights[: config.number - 1]) / sum(weights), sum(weights[: config.number]) / sum(weights)
