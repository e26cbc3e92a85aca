"""DeepSpeed-Chat's flags that no config has. Each is translated, answered with the reason it is idle, or refused."""

import argparse
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from tercet.config.base import StepConfig
from tercet.config.errors import UsageError

Config = TypeVar("Config", bound=StepConfig)
Note = tuple[str, str]
"""A line of the plan: its topic and its text."""


class Flag(NamedTuple):
    steps: str
    type: type
    reason: str = ""
    """Why it has no effect, wherever `apply` neither uses nor refuses it."""
    now: str = ""
    """The flag that does the same."""


SUPERVISED = "sft reward dpo"
ALL = f"{SUPERVISED} rlhf"
NO_DROPOUT = "dropout is always off"
OWN_END = "an answer ends with the tokenizer's or the chat template's own end token"
GATHERED = "a rollout gathers the weights once, and frees them and its cache when it ends"
NO_TENSOR_PARALLELISM = "each rank generates its own answers, without tensor parallelism"
SAMPLES = "held-out answers go to samples.jsonl and TensorBoard, every --eval_interval rollouts"

FLAGS = {
    "deepspeed": Flag(ALL, bool, "every run is on DeepSpeed"),
    "deepscale": Flag(ALL, bool, "every run is on DeepSpeed"),
    "deepscale_config": Flag(ALL, str, now="deepspeed_config"),
    "compute_fp32_loss": Flag(ALL, bool, "losses are always computed in fp32"),
    "only_optimize_lora": Flag(ALL, bool, "LoRA always freezes the backbone"),
    "lora_learning_rate": Flag(SUPERVISED, float, "--lora_dim is 0"),
    "dropout": Flag(SUPERVISED, float, NO_DROPOUT),
    "per_device_eval_batch_size": Flag(SUPERVISED, int, "--max_tokens_per_micro_batch cuts the held-out rows too"),
    "add_eot_token": Flag(SUPERVISED, bool, OWN_END),
    "eot_token": Flag("sft", str, OWN_END),
    "print_loss": Flag("sft dpo", bool, "every step shows its loss, and writes it to metrics.jsonl"),
    "eval_iters": Flag("reward", int, "an evaluation reads all the held-out rows; --eval_data_path chooses them"),
    "num_padding_at_beginning": Flag("reward", int, "rows are not padded, so a score is read where the text ends"),
    "label_smoothing": Flag("dpo", float, "DPO's labels are never smoothed"),
    "offload_reference_model": Flag("dpo", bool, "DPO keeps its reference on the device, and under LoRA loads none"),
    "actor_lora_learning_rate": Flag("rlhf", float, "--actor_lora_dim is 0"),
    "critic_lora_learning_rate": Flag("rlhf", float, "--critic_lora_dim is 0"),
    "actor_dropout": Flag("rlhf", float, NO_DROPOUT),
    "critic_dropout": Flag("rlhf", float, NO_DROPOUT),
    "enable_hybrid_engine": Flag("rlhf", bool, "the hybrid engine is always on"),
    "unpin_actor_parameters": Flag("rlhf", bool, GATHERED),
    "release_inference_cache": Flag("rlhf", bool, GATHERED),
    "inference_tp_size": Flag("rlhf", int, NO_TENSOR_PARALLELISM),
    "tp_gather_partition_size": Flag("rlhf", int, NO_TENSOR_PARALLELISM),
    "enable_mixed_precision_lora": Flag("rlhf", bool, "the backbone is not quantised, as the reference shares it"),
    "align_overflow": Flag("rlhf", bool, "only --dtype fp16 skips steps that overflow"),
    "print_answers": Flag("rlhf", bool, SAMPLES),
    "print_answers_interval": Flag("rlhf", int, SAMPLES),
    "enable_test_mode": Flag("rlhf", bool),
    "test_stop_step": Flag("rlhf", int, "--enable_test_mode is not given"),
    # The names in its scripts of 2023.
    "disable_dropout": Flag(SUPERVISED, bool, NO_DROPOUT),
    "disable_actor_dropout": Flag("rlhf", bool, NO_DROPOUT),
    "disable_critic_dropout": Flag("rlhf", bool, NO_DROPOUT),
    "per_device_train_batch_size": Flag("rlhf", int, now="per_device_generation_batch_size"),
    "per_device_mini_train_batch_size": Flag("rlhf", int, now="per_device_training_batch_size"),
    "generation_batch_numbers": Flag("rlhf", int, now="generation_batches"),
}
ONLY_ZERO = ("dropout", "actor_dropout", "critic_dropout", "label_smoothing")


def flag_types(kind: type) -> dict[str, type]:
    """The flags that this kind of config takes beside its own."""
    step = kind.name if issubclass(kind, StepConfig) else None
    return {name: flag.type for name, flag in FLAGS.items() if step in flag.steps.split()}


def take_flags(kind: type, arguments: list[str]) -> tuple[dict[str, Any], list[str]]:
    """The values of those flags, and the other arguments. A flag with a new name stays among them, in its place."""
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    types = flag_types(kind)
    for name, value_type in types.items():
        if value_type is bool:
            finder.add_argument(f"--{name}", action="store_const", const=True)
            finder.add_argument(f"--no_{name}", action="store_const", const=None, dest=name)
        else:
            finder.add_argument(f"--{name}", type=value_type)
    new_names = {f"--{name}": f"--{FLAGS[name].now}" for name in types if FLAGS[name].now}
    parts = (argument.partition("=") for argument in arguments)
    renamed = [new_names.get(name, name) + sign + value for name, sign, value in parts]
    try:
        found, others = finder.parse_known_args(arguments)[0], finder.parse_known_args(renamed)[1]
    except argparse.ArgumentError as error:
        raise UsageError(f"Cannot read {error.argument_name}: {error.message}. Mend it, or leave it out.") from error
    return {name: value for name, value in vars(found).items() if value is not None}, others


def apply(config: Config, values: dict[str, Any], given: Collection[str]) -> tuple[Config, list[Note]]:
    """The config as the flags in `values` change it, and a line on each. `given` names the config's own flags."""
    _refuse(config, values)
    idle, notes = dict(values), []
    for prefix in config.default_rates:
        rate, alpha, name = f"{prefix}learning_rate", f"{prefix}lora_alpha", f"{prefix}lora_learning_rate"
        if not config.optimization(prefix).lora_dim:
            continue
        if name in values:
            # Such a rate was chosen for DeepSpeed-Chat's scale of LoRA, which is 1 over the rank.
            changes: dict[str, Any] = {rate: idle.pop(name)} | ({} if alpha in given else {alpha: 1})
            config = replace(config, **changes)
            notes.append(("flag", f"--{name}: taken as " + " ".join(f"--{k} {v:g}" for k, v in changes.items())))
            if rate in given:
                notes.append(("no effect", f"--{rate}: --{name} replaces it, and the backbone is frozen"))
        elif rate in given and alpha not in given:
            how = f"at a scale of {getattr(config, alpha)} over the rank. For DeepSpeed-Chat's LoRA, add --{name} 5e-4"
            notes.append(("warning", f"--{rate} trains the LoRA layers, {how}"))
    if idle.pop("enable_test_mode", False):
        stop = idle.pop("test_stop_step", 0)
        limit: dict[str, Any] = {"max_steps": min(stop, config.max_steps or stop)} if stop else {"num_train_epochs": 1}
        config = replace(config, **limit)
        names = "--enable_test_mode" + " --test_stop_step" * ("test_stop_step" in values)
        notes += [("flag", f"{names}: taken as --{key} {value}") for key, value in limit.items()]
    for name in idle:
        flag = FLAGS[name]
        notes.append(
            ("flag", f"--{name}: taken as --{flag.now}") if flag.now else ("no effect", f"--{name}: {flag.reason}")
        )
    return config, notes


def _refuse(config: StepConfig, values: dict[str, Any]) -> None:
    for name, value in values.items():
        if name in ONLY_ZERO and value:
            raise UsageError(f"--{name} {value:g} would change the result, but {FLAGS[name].reason}. Leave it out.")
        if name.endswith(("lora_learning_rate", "test_stop_step")) and not 0 <= value < float("inf"):
            raise UsageError(f"--{name} is {value}. Give a finite value of at least 0.")
    if "align_overflow" in values and config.dtype == "fp16":
        raise UsageError(
            "--align_overflow would change the result: in fp16, the actor and the critic each skip only their own "
            "steps that overflow. Leave it out, or use --dtype bf16."
        )
