"""Which rows a step trains on, and which it holds out.

A row's side of every split is a hash of its first user turn. So it depends on no seed and on no order of rows,
and one prompt's rows stay together, also across files.
"""

import hashlib
from dataclasses import dataclass, field

from tercet.config.base import StepConfig
from tercet.config.errors import UsageError
from tercet.data.layouts import Example
from tercet.data.sources import Source, read_source
from tercet.runtime.log import printable
from tercet.runtime.manifest import Share

PAIR_WEIGHTS = [2.0, 4.0, 4.0]
HELD_OUT_SHARE = 0.05
MAX_HELD_OUT_PROMPTS = 512
NEEDED = {1: ("prompt", "chosen"), 2: ("prompt", "chosen", "rejected"), 3: ("prompt",)}


@dataclass
class Selection:
    train: list[Example] = field(default_factory=list)
    held_out: list[Example] = field(default_factory=list)
    shares: list[Share] = field(default_factory=list)
    digests: list[str] = field(default_factory=list)
    notes: list[tuple[str, str]] = field(default_factory=list)
    """Lines of the plan."""


def select_rows(config: StepConfig, earlier: list[Share]) -> Selection:
    selection = Selection()
    for name in config.data_path:
        source = _read(name, config, selection)
        rows, held_out = (source.train, source.test) if source.test else _hold_out(source.train)
        if config.eval_data_path:
            rows, held_out = source.train, []
        used = [share for share in earlier if source.name == share.source or source.digest == share.digest]
        share = _share(config, source, is_used=bool(used))
        taken = [row for row in rows if share.start <= _hash("step", row) < share.end]
        selection.train += taken
        selection.held_out += held_out
        selection.shares.append(share)
        note = f"{name}: {len(taken):,} of {len(source.train):,} rows"
        if share.end - share.start < 1:
            note += f" (--data_split {config.whole_split} gives this step all)"
        note += f", {len(held_out):,} held out" if held_out else ""
        if others := [column for column, is_read in source.columns.items() if not is_read]:
            note += f"; not shown to the model: {printable(', '.join(others))}"
        selection.notes.append(("data", note))
        if steps := sorted({other.step for other in used if other.start < share.end and share.start < other.end}):
            overlap = f"this share of {name} overlaps what {' and '.join(steps)} trained on"
            selection.notes.append(("warning", f"{overlap}; give every step the same --data_split"))
    if not selection.train:
        raise UsageError(
            f"Step {config.number}'s share of {', '.join(config.data_path)} is empty under "
            f"--data_split {config.data_split or '2,4,4'}. Add rows, or give this step all of them with "
            f"--data_split {config.whole_split}."
        )
    for name in config.eval_data_path:
        source = _read(name, config, selection)
        selection.held_out += source.train + source.test
    trained_on = {_hash("step", row) for row in selection.train} if config.eval_data_path else set()
    if seen := sum(_hash("step", row) in trained_on for row in selection.held_out):
        selection.notes.append(("warning", f"{seen:,} rows of --eval_data_path have a prompt that is also trained on"))
    return selection


def _read(name: str, config: StepConfig, selection: Selection) -> Source:
    source = read_source(name)
    selection.digests.append(source.digest)
    for column in NEEDED[config.number]:
        if all(getattr(row.up_to_last_answer(), column) is None for row in source.train):
            wanted = ", ".join(NEEDED[config.number]) + ("" if config.number == 2 else " (or messages)")
            raise UsageError(
                f"{name} has no `{column}` in any row. Its columns are {', '.join(source.columns)}, "
                f"and step {config.number} needs {wanted}. Add or rename the column."
            )
    return source


def _share(config: StepConfig, source: Source, is_used: bool) -> Share:
    weights = config.split_weights()
    is_pairs = 2 * sum(bool(row.rejected) for row in source.train) > len(source.train)
    if weights is None and is_pairs and (config.number < 3 or is_used):
        weights = PAIR_WEIGHTS
    start, end = 0.0, 1.0
    if weights:
        start, end = (sum(weights[:n]) / sum(weights) for n in (config.number - 1, config.number))
    return Share(config.name, source.name, source.digest, start, end)


def _hold_out(rows: list[Example]) -> tuple[list[Example], list[Example]]:
    """Taken before the steps get their shares, so that no step trains on what another holds out."""
    hashes = [_hash("held out", row) for row in rows]
    prompts = sorted(set(hashes))
    count = min(max(1, round(HELD_OUT_SHARE * len(prompts))), MAX_HELD_OUT_PROMPTS, len(prompts) - 1)
    pairs = list(zip(rows, hashes, strict=True))
    return [row for row, h in pairs if h >= prompts[count]], [row for row, h in pairs if h < prompts[count]]


def _hash(purpose: str, row: Example) -> float:
    """Uniform in [0, 1). A row with an empty prompt stands alone."""
    key = " ".join("".join(row.questions[:1]).split()) or repr((row.chosen, row.rejected, row.questions))
    return int.from_bytes(hashlib.sha256(f"{purpose}\n{key}".encode()).digest()[:6]) / 2**48
