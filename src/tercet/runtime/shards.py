"""Parameters that ZeRO-3 may have cut into one flat slice per rank. Everything here also takes whole ones."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import deepspeed
import torch
import torch.distributed as dist

from tercet.runtime import ranks


def is_sharded(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "ds_id")


def shape(parameter: Any) -> torch.Size:
    return parameter.ds_shape if is_sharded(parameter) else parameter.shape


def gathered(parameters: Iterable[torch.Tensor], to_modify: bool = False) -> AbstractContextManager[None]:
    """Makes the parameters whole within the block. All ranks must enter it."""
    return deepspeed.zero.GatheredParameters(list(parameters), modifier_rank=0 if to_modify else None)


@torch.no_grad()
def overwrite(parameter: torch.Tensor, value: torch.Tensor) -> None:
    with gathered([parameter], to_modify=True):
        parameter.copy_(value)


def my_slice(whole: Any) -> torch.Tensor:
    """This rank's slice of a tensor, cut and padded as ZeRO-3 does it."""
    if is_sharded(whole):
        return whole.ds_tensor.detach()
    size = math.ceil(whole.numel() / ranks.count())
    part = whole.detach().flatten()[ranks.rank() * size :][:size]
    return part if len(part) == size else torch.nn.functional.pad(part, (0, size - len(part)))


def joined(part: torch.Tensor, size: torch.Size) -> torch.Tensor:
    """From every rank's slice to the whole tensor."""
    whole = part.new_empty(ranks.count() * len(part), device=ranks.device())
    dist.all_gather(list(whole.view(ranks.count(), -1)), part.to(whole.device))
    return whole[: size.numel()].view(size)
