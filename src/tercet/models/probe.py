"""The parity probe: a model takes the packed path only if that gives what its stock forward pass gives."""

import numpy as np
import torch

from tercet.config.errors import first_line
from tercet.data.packing import PackedBatch, Tokens, pack
from tercet.models.attention import Unsupported, Whole
from tercet.models.packed import PackedModel, Policy, run_padded
from tercet.runtime import ranks

# Short sequences after a long one are where a leak between sequences shows most.
LENGTHS = (13, 2, 5, 3)


def choose_path(model: PackedModel) -> str | None:
    """Puts the model on the packed path, or returns why it stays on the padded one. The ranks agree."""
    vocabulary, random = model.text_config.vocab_size, np.random.default_rng(0)
    rows = [(Tokens(random.integers(vocabulary, size=n), np.arange(n)),) for n in LENGTHS]
    batch = pack(rows, ranks.device())
    with torch.no_grad():
        stock = model.run(lambda: model.hidden(batch))
        if isinstance(model, Policy):
            model.stock_head = not ranks.smallest(model.run(lambda: _head_agrees(model, stock, batch)))
            if model.stock_head:
                return "its output layer does more than scale and cap the logits"
        model.set_packed(True)
        reason = model.run(lambda: _packed_fault(model, stock, batch))
    if ranks.smallest(reason is None):
        return None
    model.set_packed(False)
    return reason or "it failed the probe on another rank"


def close(ours: torch.Tensor, stock: torch.Tensor, dtype: torch.dtype, bf16_tolerance: float = 0.1) -> bool:
    tolerance = 1e-3 if dtype == torch.float32 else bf16_tolerance
    return bool((ours.float() - stock.float()).norm() <= tolerance * stock.float().norm())


def _head_agrees(model: Policy, hidden: torch.Tensor, batch: PackedBatch) -> bool:
    try:
        return close(model.logits(hidden), run_padded(model.model, batch, "logits"), hidden.dtype, 0.02)
    except (AttributeError, RuntimeError):  # the output layer is not one linear layer over the hidden states
        return False


def _packed_fault(model: PackedModel, stock: torch.Tensor, batch: PackedBatch) -> str | None:
    windows: list[int | None] = []
    try:
        ours = model.run_layers(batch.tokens, batch.positions, Whole(batch, windows=windows))
    except Unsupported as error:
        return str(error)
    except torch.OutOfMemoryError:
        raise
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        return f"it cannot take packed rows ({first_line(error)})"
    config = model.text_config
    kinds = set(getattr(config, "layer_types", None) or ())
    if len(windows) != config.num_hidden_layers or kinds - {"full_attention", "sliding_attention"}:
        return "not all of its layers use transformers' attention interface"
    # The probe's sequences are shorter than a window, so comparing outputs cannot show that one is missed.
    window = getattr(config, "sliding_window", None)
    if window and not any(windows) and (not kinds or "sliding_attention" in kinds):
        return "it applies its sliding window through a mask"
    return None if close(ours, stock, stock.dtype) else "its outputs on packed rows differ from the stock ones"
