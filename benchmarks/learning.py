"""Makes the data of docs/learning.md, and holds its two second opinions."""

import argparse
import functools
import gzip
import json
import random
import re
from pathlib import Path

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PAIRS, HELD_OUT_PAIRS, HELD_OUT_PROMPTS = 1600, 200, 256


def sentiment(snippets: Path) -> dict[str, list[dict]]:
    """Pairs of a positive and a negative snippet, and the first four words of other snippets as prompts."""
    with gzip.open(snippets, "rt", encoding="utf-8") if snippets.suffix == ".gz" else snippets.open() as lines:
        rated = [(float(rating), text.strip()) for _, rating, text in (line.split("\t") for line in lines)]
    random.Random(0).shuffle(rated)
    good, bad = [text for rating, text in rated if rating >= 1], [text for rating, text in rated if rating <= -1]
    pairs = list(zip(good, bad, strict=False))[: PAIRS + HELD_OUT_PAIRS]
    # Openings recur, and one that the reward model has read would not be held out.
    read = {opening(text) for pair in pairs for text in pair}
    openings = dict.fromkeys(opening(text) for _, text in rated if len(text.split()) > 4)
    prompts = [{"prompt": text} for text in openings if text not in read]
    rows = [{"prompt": "", "chosen": chosen, "rejected": rejected} for chosen, rejected in pairs]
    return {
        "pairs": rows[:PAIRS],
        "pairs_held_out": rows[PAIRS:],
        "prompts": prompts[HELD_OUT_PROMPTS:],
        "prompts_held_out": prompts[:HELD_OUT_PROMPTS],
    }


def opening(text: str) -> str:
    return " ".join(text.split()[:4])


def helpful(dialogues: Path) -> dict[str, list[dict]]:
    """HH's pairs. Those of a fifth of the first turns are held out, since a dialogue gives a pair at each turn."""
    with gzip.open(dialogues, "rt", encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines]
    first_turns = [row["chosen"].partition("\n\nAssistant:")[0] for row in rows]
    distinct = sorted(set(first_turns))
    held_out = set(random.Random(0).sample(distinct, len(distinct) // 5))
    return {
        name: [row for row, turn in zip(rows, first_turns, strict=True) if (turn in held_out) == side]
        for name, side in (("pairs", False), ("pairs_held_out", True))
    }


def sums() -> dict[str, list[dict]]:
    """Every sum of two two-digit numbers, in one order only, so that no held-out sum is trained on in reverse."""
    generator = random.Random(0)
    terms = [generator.sample((a, b), 2) for a in range(10, 100) for b in range(a, 100)]
    generator.shuffle(terms)
    rows = [{"prompt": f"What is {a} + {b}?", "ground_truth": str(a + b)} for a, b in terms]
    return {"prompts": rows[HELD_OUT_PROMPTS:], "prompts_held_out": rows[:HELD_OUT_PROMPTS]}


def write(files: dict[str, list[dict]], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        path = folder / f"{name}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        print(f"{path}: {len(rows):,} rows")


def positive(prompts: list[str], answers: list[str], rows: list[dict]) -> list[float]:
    """For --eval_reward_fn: 1 where the judge finds the prompt and its continuation positive."""
    verdicts = judge()([prompt + answer for prompt, answer in zip(prompts, answers, strict=True)], batch_size=16)
    return [float(verdict["label"] == "POSITIVE") for verdict in verdicts]


@functools.cache
def judge():
    import transformers  # here, since making the data does not need it

    return transformers.pipeline("text-classification", JUDGE)


def arithmetic(model: str, held_out: Path) -> float:
    """The share of sums that a model gets right, greedily, when its answer is begun for it as "12 + 34 ="."""
    import transformers

    rows = [json.loads(line) for line in held_out.read_text().splitlines()]
    chats = [
        [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "content": row["prompt"].removeprefix("What is ").replace("?", " =")},
        ]
        for row in rows
    ]
    complete = transformers.pipeline("text-generation", model, dtype="float32")
    outputs = complete(chats, max_new_tokens=5, do_sample=False, batch_size=32)
    answers = [output[0]["generated_text"][-1]["content"] for output in outputs]
    right = [re.match(rf"[^=]*= {row['ground_truth']}\b", text) for row, text in zip(rows, answers, strict=True)]
    return sum(map(bool, right)) / len(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    tasks = parser.add_subparsers(dest="task", required=True)
    tasks.add_parser("sentiment").add_argument("snippets", type=Path, help="movieReviewSnippets_GroundTruth.txt")
    tasks.add_parser("helpful").add_argument("dialogues", type=Path, help="helpful-base/test.jsonl.gz")
    tasks.add_parser("sums")
    for task in tasks.choices.values():
        task.add_argument("folder", type=Path, help="where the JSON Lines files go")
    check = tasks.add_parser("arithmetic", help=arithmetic.__doc__)
    check.add_argument("model")
    check.add_argument("held_out", type=Path, help="prompts_held_out.jsonl of the sums")
    args = parser.parse_args()
    if args.task == "arithmetic":
        print(f"{arithmetic(args.model, args.held_out):.3f}")
    elif args.task == "sentiment":
        write(sentiment(args.snippets), args.folder)
    else:
        write(helpful(args.dialogues) if args.task == "helpful" else sums(), args.folder)
