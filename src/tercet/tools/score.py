"""`tercet score`. The rows' scores go to stdout and the summary to stderr, so that a pipe gets only JSON."""

import json
import statistics
import sys
from collections.abc import Sequence
from dataclasses import replace

import torch

from tercet.algorithms.preference import pair_checks
from tercet.config.errors import UsageError
from tercet.config.tools import ScoreConfig
from tercet.data.layouts import Example
from tercet.runtime import ranks
from tercet.runtime.failures import explained
from tercet.runtime.text import losses
from tercet.stages.common.formats import format_notes
from tercet.stages.rlhf.inputs import open_model
from tercet.stages.rlhf.reward_model import RewardModel, label_index
from tercet.tools.comparison import rate_of, rate_text
from tercet.tools.held_out import rows_to_judge
from tercet.tools.models import frozen_reward_model, idle_notes, start

# Rows that are scored before their lines are printed.
CHUNK = 128
SIDES = ("chosen", "rejected")


def run(config: ScoreConfig) -> None:
    checkpoint = open_model(config.model_name_or_path, config)
    label_index(checkpoint, config.reward_label)
    step = start(config)
    rows, warnings = rows_to_judge(step, [checkpoint], whole=not config.held_out)
    if not any(map(_answers, rows)):
        raise UsageError(f"{', '.join(config.data_path)} has no answer to score. Give rows with a `chosen` column.")
    for warning in warnings:
        _note("warning", f"{warning}; --held_out scores the others")
    model = frozen_reward_model(checkpoint, step, rows)
    notes = format_notes(step, model.encoder.template, checkpoint, rows) if model.encoder else ()
    for topic, text in (*notes, *idle_notes(step, [], checkpoint)):
        _note(topic, text)

    scored, cut = [], 0
    for first in range(0, len(rows), CHUNK):
        chunk = rows[first : first + CHUNK]
        scored += _score(model, chunk)
        cut, model.cut_inputs = cut + model.cut_inputs, 0
        for row, scores in zip(chunk, scored[first:], strict=True) if ranks.is_main() else ():
            print(json.dumps({"row": row.place, **{side: scores.get(side) for side in SIDES}}))
        sys.stdout.flush()
    _summarise(rows, scored, cut)
    _judge_pairs(rows, scored)


def _answers(row: Example) -> dict[str, Example]:
    """Each answer that a row has, as the `chosen` of an example. There are none without a prompt."""
    row = row.up_to_last_answer()
    if not isinstance(row.prompt, str) and not row.questions:
        return {}
    return {side: replace(row, chosen=getattr(row, side)) for side in SIDES if getattr(row, side) is not None}


def _score(model: RewardModel, rows: Sequence[Example]) -> list[dict[str, float]]:
    answers = [_answers(row) for row in rows]
    examples = [example for each in answers for example in each.values()]
    with explained("scoring"):
        scores = iter(model.score(examples).tolist() if examples else ())
    return [{side: next(scores) for side in each} for each in answers]


def _summarise(rows: Sequence[Example], scored: list[dict[str, float]], cut: int) -> None:
    counts = {"rows without a prompt or an answer": scored.count({}), "answers cut to fit the model": cut}
    _note("rows", f"{len(rows):,}{losses(counts)}")
    for side in SIDES:
        if values := [scores[side] for scores in scored if side in scores]:
            _note(side, f"mean {statistics.fmean(values):.3f}, spread {statistics.pstdev(values):.3f}")


def _judge_pairs(rows: Sequence[Example], scored: list[dict[str, float]]) -> None:
    """As in step 2, two identical answers are no pair, and a tie counts as wrong."""
    pairs, lengths = [], []
    for row, scores in zip(rows, scored, strict=True):
        if len(scores) == 2 and row.chosen != row.rejected:
            pairs.append([scores[side] for side in SIDES])
            lengths.append([len(getattr(row, side)) for side in SIDES])
    if not pairs:
        return
    checks = {name: float(value) for name, value in pair_checks(torch.tensor(pairs), torch.tensor(lengths)).items()}
    right = rate_text(rate_of(statistics.fmean(chosen > rejected for chosen, rejected in pairs), len(pairs)))
    _note("accuracy", f"{right} on {len(pairs):,} pairs; the longer answer wins {checks['longer_wins']:.1%}")
    if count := int(checks["matched_pairs"]):
        _note("", f"{rate_text(rate_of(checks['matched_accuracy'], count))} on the {count:,} of matched length")


def _note(topic: str, text: str) -> None:
    if ranks.is_main():
        print(f"{topic:<10}{text}", file=sys.stderr)
