"""An export's README.md. It is made to be published, so it names the user's files without their folders."""

import textwrap
from pathlib import Path
from typing import Any

import yaml

from tercet.runtime.log import say
from tercet.runtime.results import BEST, TITLES, Results
from tercet.runtime.verdict import verdict_of

MARK = "<!-- Tercet writes this card with each export. Delete this line, and it leaves the file alone. -->"
ROLES = {
    None: "the model",
    "actor": "the trained actor",
    "actor_ema": "a moving average of the actor's weights",
    "critic": "the critic, which estimates the reward that an unfinished answer will get",
    BEST: "the actor with the best held-out score",
}
INPUTS = (
    "model_name_or_path actor_model_name_or_path reward_model_name_or_path critic_model_name_or_path reward_fn "
    "eval_reward_fn data_path sft_only_data_path eval_data_path unsupervised_dataset_name"
).split()
FLAGS = (
    "data_split data_weights prompt_format max_seq_len max_prompt_seq_len max_answer_seq_len learning_rate "
    "actor_learning_rate critic_learning_rate lora_dim actor_lora_dim critic_lora_dim per_device_train_batch_size "
    "per_device_generation_batch_size generation_batches per_device_training_batch_size gradient_accumulation_steps "
    "num_samples_per_prompt ppo_epochs advantage loss_mode kl_coef temperature beta dtype seed"
).split()


def write_card(results: Results, folder: Path, role: str | None) -> None:
    path = folder / "README.md"
    if path.exists() and MARK.encode() not in path.read_bytes():
        say("no card", f"{path} is yours, and stays as it is")
        return
    flags, verdict = results.flags, verdict_of(results)
    is_scorer = role == "critic" or results.kind == "reward"
    base = flags.get("model_name_or_path") or flags["actor_model_name_or_path"]
    header: dict[str, Any] = {"library_name": "transformers", "tags": ["tercet", results.kind]}
    header["pipeline_tag"] = "text-classification" if is_scorer else "text-generation"
    if role != "critic" and not _is_local(base):  # the hub takes only its own names here
        header["base_model"] = base
    settings = {name: _public(flags[name]) for name in INPUTS if flags.get(name)}
    settings |= {name: flags[name] for name in FLAGS if flags.get(name) not in (None, [])}
    whose = " of the last actor" if role in ("critic", "actor_ema") else ""
    paragraphs = [
        f"---\n{_yaml(header)}---\n{MARK}",
        f"# {TITLES[results.kind]}",
        f"This is {ROLES[role]}, after {results.last_step:,} steps of `tercet {results.kind}`.",
        f"## Held-out results{whose}",
        verdict.headline,
        "\n".join(f"- {line}" for line in [*verdict.details, *(f"Warning. {text}" for text in verdict.warnings)]),
        "## Base model, data and main flags",
        textwrap.indent(_yaml(settings), "    "),  # Markdown leaves an indented block as it is
    ]
    path.write_text("\n\n".join(filter(None, paragraphs)), encoding="utf-8")


def _is_local(name: str) -> bool:
    return name.startswith(("/", ".")) or name.count("/") > 1 or Path(name.partition(":")[0]).exists()


def _public(value: str | list[str]) -> Any:
    if isinstance(value, list):
        return [_public(each) for each in value]
    return Path(value).name or "." if _is_local(value) else value


def _yaml(settings: dict[str, Any]) -> str:
    return yaml.safe_dump(settings, sort_keys=False)
