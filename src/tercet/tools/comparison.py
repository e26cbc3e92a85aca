"""From judged answers to a comparison's figures, as comparison.json holds them and the terminal shows them."""

import statistics
from dataclasses import asdict, dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tercet.algorithms.preference import MATCHED_LENGTH
from tercet.data.order import evenly_spaced
from tercet.runtime.intervals import share_interval
from tercet.runtime.text import printable

SHOWN_CHARACTERS = 400


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: int
    finished: bool
    kl: float | None
    """None for the baseline, and for a model whose tokens the baseline lacks."""
    scores: dict[str, float]
    """By judge."""


def summary(models: list[str], prompts: list[str], answers: list[list[Answer]]) -> dict[str, Any]:
    """`answers` is [models][prompts], with the baseline's first."""
    figures: list[dict[str, Any]] = []
    for model, own in zip(models, answers, strict=True):
        kls = [answer.kl for answer in own if answer.kl is not None]
        judges = {}
        for judge in own[0].scores:
            judges[judge] = {"score": statistics.fmean(answer.scores[judge] for answer in own)}
            judges[judge] |= _wins(own, answers[0], judge) if figures else {}
        figures.append(
            {
                "model": model,
                "answer_length": statistics.fmean(answer.tokens for answer in own),
                "finished_share": statistics.fmean(answer.finished for answer in own),
                "kl": statistics.fmean(kls) if kls else None,
                "judges": judges,
            }
        )
    rows = [{"prompt": prompt, "answers": [asdict(own[n]) for own in answers]} for n, prompt in enumerate(prompts)]
    return {"models": figures, "prompts": rows}


def _wins(own: list[Answer], baseline: list[Answer], judge: str) -> dict[str, Any]:
    outcomes, matched = [], []
    for ours, theirs in zip(own, baseline, strict=True):
        scores = ours.scores[judge], theirs.scores[judge]
        outcomes.append(0.5 if ours.text == theirs.text or scores[0] == scores[1] else float(scores[0] > scores[1]))
        # In characters, since the two models' tokens may differ.
        shorter, longer = sorted((len(ours.text), len(theirs.text)))
        if longer - shorter <= MATCHED_LENGTH * longer:
            matched.append(outcomes[-1])
    return {
        "win_rate": rate_of(statistics.fmean(outcomes), len(outcomes)),
        "ties": outcomes.count(0.5),
        "matched_win_rate": rate_of(statistics.fmean(matched), len(matched)) if matched else None,
        "matched_prompts": len(matched),
    }


def rate_of(share: float, count: int) -> dict[str, float]:
    low, high = share_interval(share, count)
    return {"share": share, "low": low, "high": high}


def rate_text(rate: dict[str, float]) -> str:
    return f"{rate['share']:.1%} ({rate['low']:.1%} to {rate['high']:.1%})"


def show(result: dict[str, Any], shown_prompts: int) -> None:
    """A model's text goes in as `Text`, in which rich looks for no markup."""
    console, models, rows = Console(highlight=False), result["models"], result["prompts"]
    names = [Text(printable(model["model"])) for model in models]
    for row in evenly_spaced(rows, shown_prompts):
        console.print(Text(f"\n{_shortened(row['prompt'])}", "bold"))
        table = Table(*(Column(name, ratio=1, overflow="fold") for name in names), box=box.SQUARE, expand=True)
        table.add_row(*(Text(_shortened(answer["text"])) for answer in row["answers"]))
        scores = (", ".join(f"{score:.2f}" for score in answer["scores"].values()) for answer in row["answers"])
        table.add_row(*(Text(f"score {each}", "dim") for each in scores))
        console.print(table)

    print(f"\nOn {len(rows):,} held-out prompts, with 95% intervals. A tie counts as half a win.")
    for model in models:
        kl = "" if model is models[0] else ", no KL, as its vocabulary is not the baseline's"
        kl = kl if model["kl"] is None else f", KL to the baseline {model['kl']:.2f} nats per answer"
        print(f"\n{printable(model['model'])}{' (the baseline)' * (model is models[0])}")
        print(f"  {model['answer_length']:.1f} tokens per answer, {model['finished_share']:.0%} finished{kl}")
        for judge, figures in model["judges"].items():
            print(f"  judged by {printable(judge)}: mean score {figures['score']:.3f}")
            if "win_rate" in figures:
                wins, matched = figures["win_rate"], figures["matched_win_rate"]
                print(f"    {'win rate':<19}{_verdict(wins)}; {figures['ties']:,} ties")
                at_length = f"{_verdict(matched)}; {figures['matched_prompts']:,} prompts" if matched else "no prompt"
                print(f"    {'at matched length':<19}{at_length} where the two answers are about as long")


def _verdict(rate: dict[str, float]) -> str:
    word = "better" if rate["low"] > 0.5 else "worse" if rate["high"] < 0.5 else "no clear difference"
    return f"{rate_text(rate)}: {word}"


def _shortened(text: str) -> str:
    text = text.strip()
    return printable(text[:SHOWN_CHARACTERS], "\n") + "..." * (len(text) > SHOWN_CHARACTERS)
