"""An estimate of the memory that each rank needs, and the `auto` settings that follow from it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from deepspeed.accelerator import get_accelerator

from tercet.config.base import Optimization, StepConfig
from tercet.config.deepspeed import read_settings
from tercet.config.errors import UsageError
from tercet.models.loading import DTYPES, Checkpoint, skeleton
from tercet.models.lora import target_layers
from tercet.models.packed import CHUNK_ELEMENTS
from tercet.runtime import ranks
from tercet.runtime.engine import MAX_BUCKET
from tercet.runtime.log import say

Config = TypeVar("Config", bound=StepConfig)

MIN_BUDGET = 512
MAX_BUDGET = {"cpu": 2048, "cuda": 8192}
# A layer keeps about this many numbers for the backward pass, per token and unit of hidden size.
ACTIVATIONS = 34
# A chunk of logits is held about this many times over, in fp32.
LOGIT_COPIES = 4
# The rest is for the allocator's slack, the libraries and the estimate's error.
USABLE_SHARE = 0.85


@dataclass(frozen=True)
class Role:
    """A model that a run loads."""

    name: str
    checkpoint: Checkpoint
    prefix: str = ""
    """Of the flags that train it. A frozen model is sharded if the one that those flags train is."""
    trained: bool = True
    is_scorer: bool = False
    offloaded: bool = False
    """For a frozen model."""

    @cached_property
    def skeleton(self) -> Any:
        return skeleton(self.checkpoint, self.is_scorer)

    def stage(self, config: StepConfig) -> int:
        stage = int(config.optimization(self.prefix).zero_stage)
        if self.trained:
            return stage
        can_shard = not self.is_scorer or self.checkpoint.is_decoder_scorer
        return 3 if can_shard and (stage == 3 or self.offloaded) else 0


@dataclass(frozen=True)
class Estimate:
    """Bytes on one rank's device."""

    weights: float
    training: float
    """Gradients and the optimizer's state."""
    working: float
    """What only this role's own pass needs, mostly activations."""


def estimate(role: Role, config: StepConfig, tokens: int, count: int, device: str) -> Estimate:
    optimization, stage, size = config.optimization(role.prefix), role.stage(config), DTYPES[config.dtype].itemsize
    text, total = role.checkpoint.config.get_text_config(), role.skeleton.num_parameters()
    off_device = (config.offload if role.trained else role.offloaded) and device == "cuda"
    weights = total * size if stage < 3 else 0 if off_device else total * size / count
    layer = tokens * text.hidden_size * size
    logits = 0 if role.is_scorer else 4 * LOGIT_COPIES * min(tokens * text.vocab_size, CHUNK_ELEMENTS[device])
    if not role.trained:
        return Estimate(weights, 0, layer * ACTIVATIONS + logits)

    trained = _trained_weights(role, optimization)
    gradients = trained * size if stage < 2 else 4 * trained / count
    optimizer = trained * (8 if stage == 0 and size == 4 else 12) / (count if stage else 1)
    training = (gradients if stage < 2 else 0) if off_device else gradients + optimizer
    if role.prefix == "actor_" and getattr(config, "enable_ema", False):
        training += 4 * trained / count
    kept = (
        text.num_hidden_layers + ACTIVATIONS
        if optimization.gradient_checkpointing
        else text.num_hidden_layers * ACTIVATIONS
    )
    working = layer * kept + logits + (2 * size * min(trained, MAX_BUCKET) if stage else 0)
    return Estimate(weights, training, working)


def peak(estimates: list[Estimate]) -> float:
    return sum(each.weights + each.training for each in estimates) + max(each.working for each in estimates)


def can_gather(role: Role, config: StepConfig, estimates: list[Estimate], memory: int) -> bool:
    """Whether a model's whole weights, and a fifth more for a KV cache, fit beside all that stays on the device."""
    whole = role.skeleton.num_parameters() * DTYPES[config.dtype].itemsize
    generating = Estimate(0, 0, 1.2 * whole)
    return (
        role.stage(config) < 3
        or peak([generating, *(replace(e, working=0) for e in estimates)]) <= USABLE_SHARE * memory
    )


def choose_dtype(config: StepConfig, earlier_try: str | None) -> str:
    in_file = [name for name in ("bf16", "fp16") if read_settings(config.deepspeed_config).get(name, {}).get("enabled")]
    has_bf16 = ranks.device().type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    best = "bf16" if ranks.smallest(has_bf16) else "fp32"
    dtype = _agreed("dtype", config.dtype, in_file[0] if in_file else "auto")
    dtype = earlier_try or best if dtype == "auto" else dtype
    if dtype == "fp16" and not get_accelerator().is_fp16_supported():
        raise UsageError("DeepSpeed has no fp16 on this device. Use --dtype bf16 or fp32.")
    return dtype


def fit_memory(config: Config, roles: list[Role], longest_row: int, count: int, memory: int, device: str) -> Config:
    """Takes the fastest settings under which a row fits, and then the largest token budget that does."""
    in_file = read_settings(config.deepspeed_config).get("zero_optimization", {}).get("stage", "auto")
    prefixes = [role.prefix for role in roles if role.trained]
    given = {p: _given_stage(config, p, in_file) for p in prefixes}

    def with_choices(stage: int, checkpointing: bool) -> Config:
        choices: dict[str, Any] = {f"{p}zero_stage": stage if given[p] == "auto" else given[p] for p in prefixes}
        choices |= {f"{p}gradient_checkpointing": True for p in prefixes if checkpointing}
        return replace(config, **choices)

    def fits(option: Config, tokens: int) -> bool:
        return peak([estimate(role, option, tokens, count, device) for role in roles]) <= USABLE_SHARE * memory

    first = 0 if count == 1 and config.dtype == "fp32" and not config.offload else 2
    stages = (first, 3) if count > 1 or config.offload else (first,)
    options = [with_choices(stage, checkpointing) for stage in stages for checkpointing in (False, True)]
    least = max(longest_row, config.max_tokens_per_micro_batch or MIN_BUDGET)
    chosen = next((option for option in options if fits(option, least)), options[-1])
    budgets = range(MAX_BUDGET[device], 0, -MIN_BUDGET)
    budget = config.max_tokens_per_micro_batch or next((n for n in budgets if fits(chosen, n)), MIN_BUDGET)
    return replace(chosen, max_tokens_per_micro_batch=budget)


def _given_stage(config: StepConfig, prefix: str, in_file: Any) -> Any:
    """Stage 1 only shares the optimizer's state out, so it stands in where DeepSpeed's stage 0 falls short."""
    flag, stages = f"{prefix}zero_stage", [config.optimization(prefix).zero_stage, in_file]
    if 0 in stages and (config.offload or config.dtype == "fp16"):
        fault = "has nothing to offload" if config.offload else "does not apply fp16's loss scale"
        say("flag", f"--{flag} 0: taken as 1, which computes the same, since DeepSpeed's stage 0 {fault}")
        stages = [stage or 1 for stage in stages]
    return _agreed(flag, *stages)


def _trained_weights(role: Role, optimization: Optimization) -> int:
    if not optimization.lora_dim:
        return role.skeleton.num_parameters()
    return sum(optimization.lora_dim * sum(m.weight.shape) for m in target_layers(role.skeleton, optimization).values())


def _agreed(flag: str, given: Any, in_file: Any) -> Any:
    if "auto" not in (given, in_file) and given != in_file:
        raise UsageError(f"--{flag} is {given}, but --deepspeed_config says {in_file}. Leave one of them out.")
    return in_file if given == "auto" else given
