"""Starts DeepSpeed engines around models."""

from typing import Any, TypeVar

import torch
import transformers
from deepspeed import DeepSpeedConfig, DeepSpeedEngine

from tercet.config.base import Optimization, StepConfig
from tercet.config.deepspeed import OWN_KEYS, merged, read_settings
from tercet.config.errors import UsageError
from tercet.runtime import ranks, shards

Engine = TypeVar("Engine", bound=DeepSpeedEngine)
Settings = dict[str, Any]

MAX_BUCKET = 200_000_000


def engine_settings(config: StepConfig, stage: int, offload: bool, trained: bool = True) -> Settings:
    """Ours, with the user's --deepspeed_config over them."""
    zero: Settings = {}
    if offload and trained:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    if offload and stage == 3:
        zero["offload_param"] = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    settings: Settings = {
        "train_micro_batch_size_per_gpu": 1,  # required, but unused: a micro-batch is cut by its tokens
        "managed_gradient_accumulation": False,
        # Given 0, fp32 at stage 0 would not measure the norm either.
        "gradient_clipping": config.max_grad_norm or 1e30,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": zero,
    }
    if stage >= 2:  # in 16 bits, the rounding of the sum would grow with the number of micro-batches
        settings["data_types"] = {"grad_accum_dtype": "fp32"}
    theirs = {key: value for key, value in read_settings(config.deepspeed_config).items() if key not in OWN_KEYS}
    # The flags have already taken the file's stage and precision over.
    chosen = {name: {"enabled": config.dtype == name} for name in ("bf16", "fp16")}
    settings = merged(merged(settings, theirs), chosen | {"zero_optimization": {"stage": stage}})
    try:
        DeepSpeedConfig(settings)
    except (ValueError, AssertionError, TypeError) as error:
        cause = " ".join(" ".join(str(error).splitlines()[:3]).split())
        raise UsageError(f"DeepSpeed refuses its settings: {cause}. Mend --deepspeed_config.") from error
    return settings


def parameter_groups(model: torch.nn.Module) -> list[dict[str, torch.nn.Parameter]]:
    """The trained parameters by name: the matrices, which decay, and then the rest."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    return [{name: p for name, p in trained.items() if (len(shards.shape(p)) > 1) == side} for side in (True, False)]


def start_engine(
    kind: type[Engine],
    model: torch.nn.Module,
    settings: Settings,
    config: StepConfig,
    optimization: Optimization,
    updates: int,
) -> Engine:
    """The engine takes any number of `backward` calls, and updates the model at each `step`."""
    matrices, rest = (list(group.values()) for group in parameter_groups(model))
    groups = [{"params": matrices, "weight_decay": optimization.weight_decay}, {"params": rest, "weight_decay": 0.0}]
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
    # DeepSpeed allocates its bucket of 500M elements whole, however small the model.
    bucket = min(sum(shards.shape(p).numel() for p in matrices + rest), MAX_BUCKET)
    settings = merged({"zero_optimization": {"reduce_bucket_size": bucket}}, settings)
    engine = _construct(kind, model, settings, optimizer=optimizer, lr_scheduler=schedule)
    if not engine.zero_optimization():  # in 16 bits DeepSpeed has taken an empty step, which would skew Adam's first
        optimizer.state.clear()
    if ranks.count() == 1:  # DeepSpeed would still copy all gradients into one buffer, sum it over one rank, and back
        engine.allreduce_no_retain = lambda *_, **__: None
    return engine


def shard_frozen(model: torch.nn.Module, settings: Settings) -> DeepSpeedEngine:
    """Puts ZeRO-3's hooks on a model that is not trained."""
    return _construct(DeepSpeedEngine, model, settings)


def _construct(kind: type[Engine], model: torch.nn.Module, settings: Settings, **training: Any) -> Engine:
    # `deepspeed.initialize` only picks the class, and cannot be given a subclass.
    return kind(args=None, model=model, config=settings, config_class=DeepSpeedConfig(settings), **training)
