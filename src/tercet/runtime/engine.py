"""Starts a DeepSpeed engine around a model."""

from typing import Any, TypeVar

import torch
import transformers
from deepspeed import DeepSpeedConfig, DeepSpeedEngine

from tercet.config.base import Optimization, StepConfig
from tercet.runtime import ranks

Engine = TypeVar("Engine", bound=DeepSpeedEngine)


def zero_stage(config: StepConfig, optimization: Optimization) -> int:
    if optimization.zero_stage == "auto":
        return 0 if ranks.count() == 1 and config.dtype == "fp32" else 2
    return optimization.zero_stage


def start_engine(
    kind: type[Engine], model: torch.nn.Module, config: StepConfig, optimization: Optimization, updates: int
) -> Engine:
    """The engine takes any number of `backward` calls, and updates the model at each `step`."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": optimization.weight_decay},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    # DeepSpeed's own Adam kernels compile for minutes at the first start.
    optimizer = torch.optim.AdamW(
        [group for group in groups if group["params"]],
        lr=optimization.learning_rate,
        betas=(config.adam_beta1, config.adam_beta2),
        fused=True,
    )
    warmup = int(config.warmup_ratio * updates) if config.num_warmup_steps is None else config.num_warmup_steps
    # The polynomial schedule divides by the learning rate, and by default refuses one below 1e-7.
    schedule_name = config.lr_scheduler_type if optimization.learning_rate else "constant"
    options = {"lr_end": 0.0} if schedule_name == "polynomial" else {}
    schedule = transformers.get_scheduler(schedule_name, optimizer, warmup, updates, options)
    stage = zero_stage(config, optimization)
    settings: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": 1,  # required, but unused: a micro-batch is cut by its tokens
        "managed_gradient_accumulation": False,
        # Given 0, fp32 at stage 0 would not measure the norm either.
        "gradient_clipping": config.max_grad_norm or 1e30,
        "bf16": {"enabled": config.dtype == "bf16"},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": _bucket(parameters)},
    }
    if stage == 2:  # in bf16, the rounding of the sum would grow with the number of micro-batches
        settings["data_types"] = {"grad_accum_dtype": "fp32"}
    # `deepspeed.initialize` only picks the class, and cannot be given a subclass.
    engine = kind(
        args=None,
        model=model,
        optimizer=optimizer,
        lr_scheduler=schedule,
        config=settings,
        config_class=DeepSpeedConfig(settings),
    )
    if stage == 0:  # in bf16 DeepSpeed has taken an empty step, which would shrink Adam's first updates
        optimizer.state.clear()
    return engine


def _bucket(parameters: list[torch.nn.Parameter]) -> int:
    """DeepSpeed allocates its bucket of 500M elements whole, however small the model."""
    return min(sum(p.numel() for p in parameters), 200_000_000)
