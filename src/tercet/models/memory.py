"""The settings that are chosen from the device. All ranks choose the same."""

import torch

from tercet.models.loading import DTYPES, Checkpoint
from tercet.runtime import ranks

MIN_BUDGET = 512
MAX_BUDGET = {"cpu": 2048, "cuda": 8192}
# A layer keeps about this many numbers for the backward pass, per token and unit of hidden size.
ACTIVATIONS = 34
# Per weight, in fp32: its master copy, its gradient and Adam's two moments. ZeRO shares them among the ranks.
OPTIMIZER_BYTES = 16


def choose_dtype() -> str:
    has_bf16 = ranks.device().type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bf16" if ranks.smallest(has_bf16) else "fp32"


def choose_budget(trained: list[Checkpoint], dtype: str) -> int:
    """The tokens whose activations fill half of what the models leave. Each trained one has a frozen twin."""
    shapes, size = [checkpoint.config.get_text_config() for checkpoint in trained], DTYPES[dtype].itemsize
    weights = sum((12 * s.num_hidden_layers * s.hidden_size + s.vocab_size) * s.hidden_size for s in shapes)
    left = ranks.smallest(ranks.total_memory()) - weights * (2 * size + OPTIMIZER_BYTES // ranks.count())
    tokens = left // 2 // (max(s.num_hidden_layers * s.hidden_size for s in shapes) * ACTIVATIONS * size)
    return min(max(tokens // MIN_BUDGET, 1) * MIN_BUDGET, MAX_BUDGET[ranks.device().type])
