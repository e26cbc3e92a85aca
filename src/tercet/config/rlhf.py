"""The flags of step 3, and what follows from them."""

import math
from dataclasses import dataclass, replace
from enum import Enum
from typing import ClassVar, Literal, Self

from tercet.config.base import ZeroStage
from tercet.config.errors import UsageError
from tercet.config.objective import ObjectiveConfig

DEFAULT_LENGTH = 1024


class OldLogprobs(Enum):
    """Where the fixed side of PPO's ratio comes from. The values are what the plan says."""

    RECOMPUTED = "no shortcut: one pass stores the old log-probs"
    DETACHED = "shortcut: no old-log-prob pass, the only update uses its own log-probs"
    SAMPLER = "shortcut: no old-log-prob pass, the sampler's log-probs serve"


@dataclass(frozen=True, kw_only=True)
class RlhfConfig(ObjectiveConfig):
    """Step 3: train a language model to raise a reward, with PPO or one of its relatives."""

    name = "rlhf"
    number = 3
    default_rates: ClassVar = {"actor_": 1e-6, "critic_": 5e-6}

    output_dir: str = "output/rlhf"
    """Where actor/, critic/, the metrics and the resolved flags go."""
    actor_model_name_or_path: str
    """The model to train, usually step 1's output. A frozen copy is the reference."""

    max_prompt_seq_len: int | None = None
    """Tokens in a prompt. Unset, 1,024 or what the context leaves."""
    max_answer_seq_len: int | None = None
    """Tokens in an answer. Unset, 1,024 or what the context leaves."""
    per_device_generation_batch_size: int = 16
    """Times --generation_batches, the answers per rank in a rollout."""
    generation_batches: int = 1
    """Multiplies the answers of a rollout."""
    num_samples_per_prompt: int = 1
    """Answers to each prompt of a rollout."""
    temperature: float = 1.0
    """Divides the logits, in sampling and in every log-prob."""
    top_p: float = 1.0
    """Sample from the likeliest tokens that hold this much probability."""
    top_k: int = 0
    """Sample from this many likeliest tokens; 0 is all."""
    rollout_backend: Literal["auto", "fast", "deepspeed"] = "auto"
    """Tercet's decoder, or DeepSpeed's own rollout. auto is fast for a model that passes the parity probe."""

    per_device_training_batch_size: int = 16
    """Times --gradient_accumulation_steps, the answers per rank in a minibatch: one optimizer step."""
    ppo_epochs: int = 1
    """Passes over each rollout."""
    recompute_old_log_prob: Literal["auto", "true", "false"] = "auto"
    """Whether a pass stores the old log-probs. auto skips it when a rollout feeds one update."""

    actor_learning_rate: float | None = None
    """The actor's peak learning rate. Unset, 1e-6, or 1e-5 under LoRA."""
    critic_learning_rate: float | None = None
    """The critic's peak learning rate. Unset, 5e-6, or 5e-5 under LoRA."""
    actor_weight_decay: float = 0.0
    """AdamW's decay of the actor's matrices."""
    critic_weight_decay: float = 0.0
    """AdamW's decay of the critic's matrices."""
    actor_zero_stage: ZeroStage = "auto"
    """auto is the first that fits of 0 (for fp32 on one rank), 2 and 3."""
    critic_zero_stage: ZeroStage = "auto"
    """auto is the first that fits of 0 (for fp32 on one rank), 2 and 3."""
    actor_gradient_checkpointing: bool = False
    """Recompute the actor's layers in the backward pass, to save memory."""
    critic_gradient_checkpointing: bool = False
    """Recompute the critic's layers in the backward pass, to save memory."""
    actor_lora_dim: int = 0
    """The rank of the actor's LoRA; 0 trains all weights. With LoRA, the actor's backbone is also the reference."""
    critic_lora_dim: int = 0
    """The rank of the critic's LoRA. If the critic starts from the reward model, its backbone then serves both."""
    actor_lora_alpha: int = 32
    """LoRA's change is scaled by this over its rank."""
    critic_lora_alpha: int = 32
    """LoRA's change is scaled by this over its rank."""
    actor_lora_module_name: str = ""
    """LoRA adapts the linear layers whose names hold this text. Empty, all of them."""
    critic_lora_module_name: str = ""
    """LoRA adapts the linear layers whose names hold this text. Empty, all of them."""
    offload_reference_model: bool = False
    """Keep the reference's weights in CPU memory, and fetch them a layer at a time."""
    offload_reward_model: bool = False
    """Keep the reward model's weights in CPU memory, and fetch them a layer at a time."""
    critic_warmup_steps: int | None = None
    """Rollouts that train the critic alone. Unset, none; for a zero head, a tenth of the run, up to 20."""
    enable_ema: bool = False
    """Also write actor_ema/, a moving average of the actor's weights."""
    ema_decay: float = 0.992
    """What the average keeps of itself at each update."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("max_prompt_seq_len", "max_answer_seq_len", "temperature", "top_p")
        self.require_positive("per_device_generation_batch_size", "generation_batches", "num_samples_per_prompt")
        self.require_positive("per_device_training_batch_size", "ppo_epochs")
        self.require_between(0, 1, "top_p", "ema_decay")
        self.require_between(0, math.inf, "top_k", "critic_warmup_steps")
        if self.recompute_old_log_prob == "false" and self.ppo_epochs > 1:
            raise UsageError(
                f"--recompute_old_log_prob false is a shortcut for one epoch, but --ppo_epochs is {self.ppo_epochs}: "
                "later epochs need stored log-probs to clip against. Use --recompute_old_log_prob auto, "
                "or --ppo_epochs 1."
            )

    @property
    def model_paths(self) -> list[str]:
        paths = self.actor_model_name_or_path, self.reward_path, self.critic_model_name_or_path
        return [path for path in paths if path]

    @property
    def longest_row(self) -> int:
        return (self.max_prompt_seq_len or DEFAULT_LENGTH) + (self.max_answer_seq_len or DEFAULT_LENGTH)

    def global_batch(self, ranks: int) -> list[int]:
        return [self.rollout_size(ranks), self.minibatch_size(ranks)]

    def minibatch_size(self, ranks: int) -> int:
        return self.per_device_training_batch_size * self.gradient_accumulation_steps * ranks

    def requested_rollout_size(self, ranks: int) -> int:
        return self.per_device_generation_batch_size * self.generation_batches * ranks

    def rollout_size(self, ranks: int) -> int:
        """Answers in a rollout, grown to hold at least one minibatch and whole groups."""
        answers = max(self.requested_rollout_size(ranks), self.minibatch_size(ranks))
        return math.ceil(answers / self.num_samples_per_prompt) * self.num_samples_per_prompt

    def updates_per_rollout(self, ranks: int) -> int:
        return self.ppo_epochs * math.ceil(self.rollout_size(ranks) / self.minibatch_size(ranks))

    def old_logprobs(self, ranks: int, sampler_has_logprobs: bool, needed_before_update: bool) -> OldLogprobs:
        """Resolves --recompute_old_log_prob. A KL term in the reward, say, needs log-probs before any update."""
        choice, one_update = self.recompute_old_log_prob, self.updates_per_rollout(ranks) == 1
        needs_pass = not sampler_has_logprobs and (not one_update or needed_before_update)
        if choice == "false" and needs_pass:
            raise UsageError(
                "--recompute_old_log_prob false needs the sampler's log-probs here, and DeepSpeed's rollout "
                "records none. Use --recompute_old_log_prob auto."
            )
        if choice == "true" or needs_pass or (choice == "auto" and not one_update):
            return OldLogprobs.RECOMPUTED
        return OldLogprobs.DETACHED if one_update else OldLogprobs.SAMPLER

    def fitted_to(self, context: int) -> Self:
        """With the two length limits resolved against the models' context."""
        prompt, answer = self.max_prompt_seq_len, self.max_answer_seq_len
        given = {"--max_prompt_seq_len": prompt, "--max_answer_seq_len": answer}
        answer = answer or min(DEFAULT_LENGTH, context - (prompt or min(DEFAULT_LENGTH, context // 2)))
        prompt = prompt or min(DEFAULT_LENGTH, context - answer)
        if min(prompt, answer) < 1 or prompt + answer > context:
            flags = " and ".join(f"{flag} {value}" for flag, value in given.items() if value)
            raise UsageError(
                f"With {flags}, a prompt and its answer exceed the model's context of {context} tokens. "
                f"Give limits that add up to at most {context}, or leave them out."
            )
        return replace(self, max_prompt_seq_len=prompt, max_answer_seq_len=answer)

    def idle_flags(self, ranks: int) -> dict[str, str]:
        idle = super().idle_flags(ranks)
        if self.updates_per_rollout(ranks) == 1:
            clips = ("clip_ratio_low", "clip_ratio_high", "dual_clip", "value_clip", "kl_cov_coef", "target_kl")
            idle |= dict.fromkeys(clips, "with one update per rollout, no update sees a model that has moved")
        if not self.enable_ema:
            idle["ema_decay"] = "--enable_ema is not given"
        return idle
