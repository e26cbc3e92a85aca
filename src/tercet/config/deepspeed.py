"""The user's own DeepSpeed settings."""

import json
from pathlib import Path
from typing import Any

from tercet.config.errors import UsageError

# What Tercet's flags decide, whatever the file says.
OWN_KEYS = {
    "optimizer": "the learning-rate, Adam and weight-decay flags",
    "scheduler": "--lr_scheduler_type",
    "train_batch_size": "the batch-size flags",
    "train_micro_batch_size_per_gpu": "--max_tokens_per_micro_batch",
    "gradient_accumulation_steps": "--gradient_accumulation_steps",
    "managed_gradient_accumulation": "--max_tokens_per_micro_batch",
    "gradient_clipping": "--max_grad_norm",
    "hybrid_engine": "--rollout_backend",
}


def read_settings(path: str | None) -> dict[str, Any]:
    """Without the values that are "auto", which are left to Tercet."""
    if path is None:
        return {}
    try:
        text = Path(path).read_bytes()
        settings = json.loads(text, object_hook=lambda section: {k: v for k, v in section.items() if v != "auto"})
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read --deepspeed_config {path}: {error}. Check the path and the JSON.") from error
    sections = ("zero_optimization", "bf16", "fp16")
    if not isinstance(settings, dict) or not all(isinstance(settings.get(name, {}), dict) for name in sections):
        raise UsageError(f"--deepspeed_config {path} is no DeepSpeed config. Write it as an object of sections.")
    return settings


def merged(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    both = {key for key in theirs if isinstance(theirs[key], dict) and isinstance(ours.get(key), dict)}
    return ours | theirs | {key: merged(ours[key], theirs[key]) for key in both}
