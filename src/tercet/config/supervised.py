"""The flags of steps 1 and 2, and of DPO."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from tercet.config.base import StepConfig, ZeroStage
from tercet.config.errors import UsageError

DEFAULT_LENGTH = 2048


@dataclass(frozen=True, kw_only=True)
class SupervisedConfig(StepConfig):
    model_name_or_path: str
    """The model to start from: a folder or a hub name."""
    max_seq_len: int | None = None
    """Tokens in a conversation. Unset, 2,048 or the model's context if that is shorter."""
    per_device_train_batch_size: int = 16
    """Rows per rank in an optimizer step."""
    learning_rate: float | None = None
    """The peak learning rate. Unset, 1e-5 in step 1, 5e-6 in step 2 and 1e-6 in DPO; ten times that under LoRA."""
    weight_decay: float = 0.0
    """AdamW's decay of matrices; biases and norms have none."""
    zero_stage: ZeroStage = "auto"
    """auto is the first that fits of 0 (for fp32 on one rank), 2 and 3."""
    gradient_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory. It turns itself on where a row would not fit."""
    lora_dim: int = 0
    """The rank of LoRA, which freezes the backbone; 0 trains all weights."""
    lora_alpha: int = 32
    """LoRA's change is scaled by this over its rank."""
    lora_module_name: str = ""
    """LoRA adapts the linear layers whose names hold this text. Empty, all of them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("max_seq_len", "per_device_train_batch_size")

    @property
    def model_paths(self) -> list[str]:
        return [self.model_name_or_path]

    @property
    def longest_row(self) -> int:
        return (self.max_seq_len or DEFAULT_LENGTH) * (2 if self.number == 2 else 1)

    def global_batch(self, ranks: int) -> list[int]:
        return [self.per_device_train_batch_size * self.gradient_accumulation_steps * ranks]

    def fitted_to(self, context: int) -> Self:
        """With the length limit resolved against the model's context."""
        length = self.max_seq_len or min(DEFAULT_LENGTH, context)
        if length > context:
            raise UsageError(
                f"--max_seq_len {length} exceeds the model's context of {context} tokens. Lower it, or leave it out."
            )
        return replace(self, max_seq_len=length)


@dataclass(frozen=True, kw_only=True)
class SftConfig(SupervisedConfig):
    """Step 1: fine-tune a language model on the assistant's turns."""

    name = "sft"
    number = 1
    default_rates: ClassVar = {"": 1e-5}

    output_dir: str = "output/sft"
    """Where the model, the metrics and the resolved flags go."""
    sft_only_data_path: tuple[str, ...] = ()
    """More sources, which --data_split does not cut."""


@dataclass(frozen=True, kw_only=True)
class RewardConfig(SupervisedConfig):
    """Step 2: train a reward model to score chosen answers above rejected ones."""

    name = "reward"
    number = 2
    default_rates: ClassVar = {"": 5e-6}

    output_dir: str = "output/reward"
    """Where the model, the metrics and the resolved flags go."""
    margin: float = 0.0
    """How far a chosen score has to be above the rejected one for their loss to be that of a tie."""
    centering_coef: float = 0.0
    """The weight of a penalty on (chosen + rejected) squared, which keeps the scores around 0."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_between(0, math.inf, "margin", "centering_coef")


@dataclass(frozen=True, kw_only=True)
class DpoConfig(SupervisedConfig):
    """Train a language model directly on step 2's pairs, in place of steps 2 and 3."""

    name = "dpo"
    number = 2
    default_rates: ClassVar = {"": 1e-6}

    output_dir: str = "output/dpo"
    """Where the model, the metrics and the resolved flags go."""
    beta: float = 0.1
    """The price of moving away from the starting model."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("beta")
