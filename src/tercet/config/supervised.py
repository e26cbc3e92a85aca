"""The flags of steps 1 and 2, and of DPO."""

import math
from dataclasses import dataclass, replace
from typing import Self

from tercet.config.base import Optimization, StepConfig, ZeroStage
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
    learning_rate: float = 1e-5
    """The peak learning rate."""
    weight_decay: float = 0.0
    """AdamW's decay of matrices; biases and norms have none."""
    zero_stage: ZeroStage = "auto"
    """auto is 0 for fp32 on one rank, else 2."""
    gradient_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("max_seq_len", "per_device_train_batch_size")
        self.require_between(0, math.inf, "learning_rate", "weight_decay")

    @property
    def model_paths(self) -> list[str]:
        return [self.model_name_or_path]

    @property
    def optimization(self) -> Optimization:
        return Optimization(
            learning_rate=self.learning_rate,
            weight_decay=self.weight_decay,
            zero_stage=self.zero_stage,
            gradient_checkpointing=self.gradient_checkpointing,
        )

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

    output_dir: str = "output/sft"
    """Where the model, the metrics and the resolved flags go."""


@dataclass(frozen=True, kw_only=True)
class RewardConfig(SupervisedConfig):
    """Step 2: train a reward model to score chosen answers above rejected ones."""

    name = "reward"
    number = 2

    output_dir: str = "output/reward"
    """Where the model, the metrics and the resolved flags go."""
    learning_rate: float = 5e-6
    """The peak learning rate."""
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

    output_dir: str = "output/dpo"
    """Where the model, the metrics and the resolved flags go."""
    learning_rate: float = 1e-6
    """The peak learning rate."""
    beta: float = 0.1
    """The price of moving away from the starting model."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("beta")
