"""The one attention function, for training, scoring, prefill and decoding.

Transformers calls it in place of its own, with no mask, and hands down the `layout` that we give the model.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint

from tercet.data.packing import PackedBatch

NAME = "tercet"
# Arguments that models pass along, and that have no bearing on attention.
BYSTANDERS = {"position_ids", "cache_position", "use_cache", "return_dict", "output_router_logits"}


class Unsupported(Exception):
    """The model wants attention that this function cannot give."""


@dataclass
class Cache:
    """Per layer, keys and values of [slots, capacity, kv heads, head size], allocated when first written."""

    slots: int
    capacity: int
    layers: dict[int, tuple[torch.Tensor, ...]] = field(default_factory=dict)

    def write(self, layer: int, places: torch.Tensor, *new: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if layer not in self.layers:
            self.layers[layer] = tuple(x.new_zeros(self.slots, self.capacity, *x.shape[1:]) for x in new)
        for stored, x in zip(self.layers[layer], new, strict=True):
            stored.flatten(0, 1).index_copy_(0, places, x)
        return self.layers[layer]

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for layer in self.layers.values() for tensor in layer]


@dataclass
class Whole:
    """The layout of whole sequences. With a cache, `places` says where each whole token's key goes."""

    batch: PackedBatch
    cache: Cache | None = None
    places: torch.Tensor | None = None
    windows: list[int | None] | None = None
    """If a list, each call adds the sliding window that it applied."""


@dataclass
class Step:
    """The layout of one new token for each of the cache's first slots."""

    cache: Cache
    places: torch.Tensor
    lengths: torch.Tensor
    """[rows], int32: cached tokens, with the new one."""
    longest: int
    """No length is above this."""
    query_bounds: torch.Tensor
    key_bounds: torch.Tensor


@dataclass(frozen=True)
class Options:
    scale: float
    window: int | None
    softcap: float | None
    sinks: torch.Tensor | None


@torch.compiler.disable  # its loops over sequences would make a new graph for each batch
def attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    *,
    layout: Whole | Step | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [1, heads, tokens, head size], and returns [1, tokens, heads, head size]."""
    unknown = [name for name, x in others.items() if name not in BYSTANDERS and x is not None and x is not False]
    if unknown:
        raise Unsupported(f"its attention takes an unknown argument, {unknown[0]}")
    if layout is None or attention_mask is not None or dropout or is_causal is False:
        raise Unsupported("its attention is not plain causal attention")
    options = Options(query.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window or None, softcap, s_aux)
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    attend = _attend_step if isinstance(layout, Step) else _attend_whole
    return attend(q, k, v, layout, module, options)[None], None  # type: ignore[arg-type]


transformers.AttentionInterface.register(NAME, attention)


def _attend_whole(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, layout: Whole, module: Any, options: Options
) -> torch.Tensor:
    batch = layout.batch
    if layout.windows is not None:
        layout.windows.append(options.window)
    if batch.expand is not None:
        q, k, v = (x.index_select(0, batch.expand) for x in (q, k, v))
    if layout.cache is not None and layout.places is not None:
        layout.cache.write(module.layer_idx, layout.places, k, v)
    if _flash_applies(q, v, options):
        longest = max(batch.lengths)
        out = flash(q, k, v, batch.bounds, batch.bounds, longest, longest, options)
    else:
        # `split`, since each slice would make a gradient of the whole tensor's size.
        sequences = zip(*(x.transpose(0, 1)[None].split(batch.lengths, dim=2) for x in (q, k, v)), strict=True)
        parts = [_plain(q, k, v, _causal_mask(q, options), options) for q, k, v in sequences]
        out = torch.cat([part[0].transpose(0, 1) for part in parts])
    return out if batch.contract is None else out.index_select(0, batch.contract)


def _attend_step(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, layout: Step, module: Any, options: Options
) -> torch.Tensor:
    keys, values = layout.cache.write(module.layer_idx, layout.places, k, v)
    if _flash_applies(q, v, options):
        bounds = layout.query_bounds, layout.key_bounds
        return flash(q, keys.flatten(0, 1), values.flatten(0, 1), *bounds, 1, layout.longest, options, layout.lengths)
    rows, heads, _ = q.shape
    age = layout.lengths[:, None] - 1 - torch.arange(layout.longest, device=q.device)
    keys, values = (x[:rows, : layout.longest].transpose(1, 2) for x in (keys, values))
    # The heads that share a key head act as its several queries, so each key is read once.
    out = _plain(q.unflatten(1, (keys.shape[1], -1)), keys, values, _visible(age, options)[:, None, None], options)
    return out.reshape(rows, heads, -1)


def _flash_applies(q: torch.Tensor, v: torch.Tensor, options: Options) -> bool:
    size = q.shape[-1]
    return (
        q.is_cuda
        and q.dtype != torch.float32
        and options.softcap is None
        and options.sinks is None
        and size == v.shape[-1] <= 256
        and size % 8 == 0
        and torch.cuda.get_device_capability(q.device)[0] >= 8
    )


def flash(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    query_bounds: torch.Tensor,
    key_bounds: torch.Tensor,
    longest_query: int,
    longest_key: int,
    options: Options,
    used_keys: torch.Tensor | None = None,
) -> torch.Tensor:
    """FlashAttention on [tokens, heads, head size], with a backward pass.

    The op is private, but torch 2.11 has no public one that reads a partly filled cache.
    """
    window = {"window_size_left": options.window - 1, "window_size_right": 0} if options.window else {}
    causal = used_keys is None  # a decoding step sees every key that is in use
    arguments = q, k, v, query_bounds, key_bounds, longest_query, longest_key, 0.0, causal, False
    return torch.ops.aten._flash_attention_forward(*arguments, scale=options.scale, seqused_k=used_keys, **window)[0]


def _visible(age: torch.Tensor, options: Options) -> torch.Tensor:
    """`age` is a query's position minus a key's."""
    return (age >= 0) & (age < options.window) if options.window else age >= 0


def _causal_mask(q: torch.Tensor, options: Options) -> torch.Tensor | None:
    """None where torch's own causal flag says it all."""
    length = q.shape[2]
    if options.softcap is None and options.sinks is None and length <= (options.window or length):
        return None
    positions = torch.arange(length, device=q.device)
    return _visible(positions[:, None] - positions, options)


def _plain(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, options: Options
) -> torch.Tensor:
    """Attention on [rows, heads, tokens, head size]."""
    if mask is None or (options.softcap is None and options.sinks is None):
        return F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=options.scale, enable_gqa=q.shape[1] != k.shape[1]
        )
    if q.requires_grad:  # the scores, of tokens x tokens, are too large to keep for the backward pass
        return checkpoint(_by_scores, q, k, v, mask, options, use_reentrant=False, preserve_rng_state=False)
    return _by_scores(q, k, v, mask, options)


def _by_scores(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor, options: Options) -> torch.Tensor:
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    scores = (q @ k.mT).float() * options.scale
    if options.softcap is not None:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    scores = scores.masked_fill(~mask, -torch.inf)
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks.view(q.shape[1], -1, 1).expand(*scores.shape[:-1], 1)], -1)
    return scores.softmax(-1)[..., : k.shape[2]].to(v.dtype) @ v
