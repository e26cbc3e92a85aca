"""The demo: a small pretrained model learns to review things, and then to review them warmly."""

import json
import random
import shlex
import statistics
import sys
from pathlib import Path
from typing import Any

import transformers
import yaml

from tercet.config.demo import DemoConfig
from tercet.config.errors import UsageError, first_line
from tercet.config.pipeline import parse_pipeline
from tercet.data.order import evenly_spaced
from tercet.runtime.intervals import standard_error
from tercet.runtime.results import read_results
from tercet.runtime.text import printable
from tercet.tools import pipeline, reviews

SHOWN_ANSWERS = 8
SETTINGS: dict[str, dict[str, Any]] = {
    "sft": {"learning_rate": 1e-4},
    "reward": {"learning_rate": 5e-5, "data_split": "0,1,0"},
    "rlhf": {
        "max_steps": 12,
        "max_prompt_seq_len": 32,
        "max_answer_seq_len": 24,
        "per_device_generation_batch_size": 32,
        "per_device_training_batch_size": 8,
        "ppo_epochs": 2,
        "actor_learning_rate": 1e-5,
        "critic_learning_rate": 1e-5,
        "kl_coef": 0.2,
        "missing_eos_penalty": 1,
    },
}


def run(config: DemoConfig) -> None:
    folder = Path(config.output_dir)
    judge = _load_judge(config.judge_name_or_path)  # first, so that a failed download costs no training
    rng, seen, unseen = random.Random(config.seed), reviews.THINGS, reviews.HELD_OUT_THINGS
    data = {
        "sft": (reviews.demonstrations(640, seen, rng), reviews.demonstrations(64, unseen, rng)),
        "reward": (reviews.pairs(320, seen, rng), reviews.pairs(64, unseen, rng)),
        "rlhf": (reviews.prompts(seen), reviews.prompts(unseen)),
    }
    # On more ranks the batches would grow, and the settings are for these.
    settings: dict[str, Any] = {"model_name_or_path": config.model_name_or_path, "output_dir": str(folder)}
    settings |= {"seed": config.seed, "num_gpus": 1}
    for step, sides in data.items():
        settings[step] = dict(SETTINGS[step])
        for key, suffix, rows in zip(("data_path", "eval_data_path"), ("", "_held_out"), sides, strict=True):
            path = folder / "data" / f"{step}_seed{config.seed}{suffix}.jsonl"
            settings[step][key] = _write(path, "".join(json.dumps(row) + "\n" for row in rows))
    settings["compare"] = {"shown_prompts": 0}  # the demo shows answers itself, with the judge's scores
    arguments = ["--config", _write(folder / "pipeline.yaml", yaml.safe_dump(settings, sort_keys=False))]
    arguments += ["--overwrite_output_dir"] * config.overwrite_output_dir
    print(f"The demo runs: tercet pipeline {shlex.join(arguments)}\n", flush=True)
    pipeline.run(parse_pipeline(arguments))
    _report(folder, judge)


def _load_judge(name: str) -> Any:
    try:
        judge = transformers.pipeline("text-classification", name, top_k=None, device="cpu")
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot load the judge {name}: {first_line(error)}. Check the path or name.") from error
    if "POSITIVE" not in judge.model.config.id2label.values():
        raise UsageError(f"The judge {name} has no label POSITIVE. Give a sentiment classifier that has.")
    return judge


def _write(path: Path, text: str) -> str:
    """A file that holds the text already is left alone, so that what was made from it stays finished."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another --output_dir.") from error
    return str(path)


def _report(folder: Path, judge: Any) -> None:
    results = {step: read_results(folder / step) for step in SETTINGS}
    answers = results["rlhf"].answers()
    samples = [sample for pair in answers for sample in pair]
    for sample, labels in zip(samples, judge([sample["answer"] for sample in samples]), strict=True):
        sample["judge"] = next(label["score"] for label in labels if label["label"] == "POSITIVE")

    print("\nHeld-out answers, each with the judge's probability that it is positive:\n")
    for old, new in evenly_spaced(answers, SHOWN_ANSWERS):
        print(printable(old["prompt"]))
        print(f"  before PPO  {old['judge']:.2f}  {printable(old['answer'])}")
        print(f"  after PPO   {new['judge']:.2f}  {printable(new['answer'])}")

    print(f"\n{'Held out':<36}{'before':>8}{'after':>8}")
    for title, step, name in (("1. loss", "sft", "eval/loss"), ("2. pair accuracy", "reward", "eval/accuracy")):
        first, *_, last = results[step].evaluations
        print(f"{title:<36}{first[name]:8.2f}{last[name]:8.2f}")
    for title, name in (("3. reward model's score", "score"), ("3. judge, unseen in training", "judge")):
        olds, news = ([sample[name] for sample in side] for side in zip(*answers, strict=True))
        gains = [new[name] - old[name] for old, new in answers]
        gain = f"{statistics.fmean(gains):+.2f}, standard error {standard_error(gains):.2f}"
        print(f"{title:<36}{statistics.fmean(olds):8.2f}{statistics.fmean(news):8.2f}    {gain}")
    kl = results["rlhf"].evaluations[-1]["eval/kl"]
    print(f"{'3. KL to step 1, nats per answer':<36}{'':8}{kl:8.2f}")
    tensorboard = Path(sys.executable).with_name("tensorboard")
    print(f"\nSee the curves with: {shlex.join([str(tensorboard), '--logdir', str(folder)])}")
    print("and open http://localhost:6006/#custom_scalars")
