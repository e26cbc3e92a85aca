"""Did it work? The same few sentences end a run in the terminal, head its report, and stand on its model card."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Literal

from tercet.runtime.health import Health
from tercet.runtime.intervals import mean_interval, share_interval
from tercet.runtime.results import BEST, Record, Results, read_best
from tercet.runtime.text import number

Outcome = Literal["good", "unclear", "bad"]
MOVES = {1: "rose", 0: "did not clearly change", -1: "fell"}
# Of a loss. A smaller change may not even show in its three digits.
LEAST_CHANGE = 0.01


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    headline: str
    details: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def verdict_of(results: Results) -> Verdict:
    """It compares the first evaluation with the last."""
    evaluations, warnings = results.evaluations, list(Health(results).warnings.values())
    if len(evaluations) < 2:
        started = evaluations or not results.metrics
        reason = "the trained model has not been evaluated" if started else "there are no held-out rows"
        return Verdict("bad" if warnings else "unclear", f"No verdict, since {reason}.", warnings=warnings)
    first, last = evaluations[0], evaluations[-1]
    if results.kind == "rlhf":
        return _of_policy(results, first, last, warnings)
    return _of_scorer(last) if "eval/pairs" in last else _of_loss(first, last)


def _of_loss(first: Record, last: Record) -> Verdict:
    before, after = first["eval/loss"], last["eval/loss"]
    outcome: Outcome = (
        "unclear" if abs(after - before) <= LEAST_CHANGE * before else "good" if after < before else "bad"
    )
    move = {"good": "fell", "unclear": "barely changed", "bad": "rose"}[outcome]
    headline = f"The held-out loss {move}: {_moved(first, last, 'eval/loss')}."
    details = []
    if "eval/perplexity" in last:
        details.append(f"Perplexity: {_moved(first, last, 'eval/perplexity')}.")
    if "eval/accuracy" in last:
        details.append(f"It favours the chosen answer in {last['eval/accuracy']:.1%} of the held-out pairs.")
    return Verdict(outcome, headline, details)


def _of_scorer(last: Record) -> Verdict:
    low, longer = last["eval/accuracy_low"], last["eval/longer_wins"]
    # Where the shorter answer mostly wins, that is the rule to beat.
    rule, baseline = ("longer", longer) if longer >= 0.5 else ("shorter", 1 - longer)
    outcome: Outcome = "good" if low > baseline else "bad" if last["eval/accuracy_high"] < baseline else "unclear"
    headline = {
        "good": f'The reward model beats chance and "the {rule} answer wins".',
        "unclear": f'The reward model is not clearly better than "the {rule} answer wins".',
        "bad": f'The reward model is worse than "the {rule} answer wins".',
    }[outcome]
    accuracy = _accuracy(last["eval/accuracy"], last["eval/pairs"])
    details = [f"Held-out accuracy: {accuracy}. The longer answer wins {longer:.1%}."]
    if last["eval/matched_pairs"]:
        details.append(f"At matched length: {_accuracy(last['eval/matched_accuracy'], last['eval/matched_pairs'])}.")
    if "eval/length_correlation" in last:
        details.append(f"The score's correlation with length, within a pair: {last['eval/length_correlation']:+.2f}.")
    confidence, error = last["eval/confidence"], last["eval/calibration_error"]
    details.append(f"Calibration: it is {confidence:.1%} sure on average, and off by {100 * error:.1f} points.")
    return Verdict(outcome, headline, details)


def _of_policy(results: Results, first: Record, last: Record, warnings: list[str]) -> Verdict:
    answers, details, moves = results.answers(), [], {}
    for title, key, name in (("Held-out reward", "score", "eval/reward"), ("Judge", "judge", "eval/judge")):
        if name not in first or name not in last:
            continue
        gains, gain = [new[key] - old[key] for old, new in answers if key in old and key in new], ""
        if len(gains) > 1:
            low, high = mean_interval(gains)
            moves[key] = (low > 0) - (high < 0)
            gain = f", a change of {fmean(gains):+.3g} (95% interval {low:+.3g} to {high:+.3g}, {len(gains):,} prompts)"
        details.append(f"{title}: {_moved(first, last, name)}{gain}.")
    kl = f"; KL to the start: {number(last['eval/kl'])} nats per answer" if "eval/kl" in last else ""
    details.append(f"Answer length: {_moved(first, last, 'eval/answer_length')} tokens{kl}.")

    reward, judge = moves.get("score", 0), moves.get("judge")
    headline = f"The held-out reward {MOVES[reward]}"
    if judge is not None:
        headline += f", {'and' if judge == reward else 'but'} the judge's score {MOVES[judge]}"
    headline += ". The run was not healthy." if warnings else "."
    outcome: Outcome = "bad" if warnings or -1 in moves.values() else "good" if reward and judge != 0 else "unclear"
    return Verdict(outcome, headline, details, warnings)


def best_actor_lines(folder: Path) -> list[str]:
    """One line, if the run has kept a best actor."""
    if not (best := read_best(folder)):
        return []
    return [f"{BEST}/ is the actor of step {best['step']}, with {best['metric']} {number(best['score'])}."]


def _accuracy(share: float, pairs: float) -> str:
    low, high = share_interval(share, pairs)
    return f"{share:.1%} (95% interval {low:.1%} to {high:.1%}, {pairs:,.0f} pairs)"


def _moved(first: Record, last: Record, name: str) -> str:
    return f"from {number(first[name])} to {number(last[name])}"
