"""Draws tokens. A draw's randomness is a hash of its key, so it does not depend on the batch that it is in."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

Watch = Callable[[list[int]], None]
"""Is shown a lone prompt's answer so far, each time that it has grown."""


@dataclass(frozen=True)
class Sampling:
    """The temperature is the policy's own, since it also applies to every log-prob."""

    max_tokens: int
    stop_tokens: list[int]
    top_k: int = 0
    top_p: float = 1.0


@dataclass(frozen=True)
class Answers:
    """Padding holds 0 and 0.0."""

    tokens: torch.Tensor
    """[rows, max tokens]. An answer that stopped ends with its stop token."""
    lengths: torch.Tensor
    """[rows]"""
    logprobs: torch.Tensor | None
    """[rows, max tokens]: the sampler's, over the whole vocabulary. None if the backend records none."""


def sample(logprobs: torch.Tensor, keys: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """One token for each row of [rows, vocabulary], by the int64 `keys` of [rows].

    It draws a block of the vocabulary and then a token in the block. That is the same distribution as one
    draw, from two square roots of the vocabulary's worth of random numbers.
    """
    probs = _truncated(logprobs.exp(), sampling)
    rows, vocabulary = probs.shape
    width = math.isqrt(vocabulary - 1) + 1
    blocks = F.pad(probs, (0, width * width - vocabulary)).view(rows, width, width)
    # Of exponential clocks that run at the given rates, each is the first to ring in proportion to its rate.
    clocks = -_uniform(keys, 2 * width).log()
    block = (blocks.sum(-1) / clocks[:, :width]).argmax(-1)
    within = blocks.gather(1, block[:, None, None].expand(rows, 1, width))[:, 0]
    return (block * width + (within / clocks[:, width:]).argmax(-1)).clamp(max=vocabulary - 1)


def _truncated(probs: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Zeroes what top-k, and then top-p, leave out. Tokens that tie with the last one in stay in."""
    top_k = min(sampling.top_k, probs.shape[1])
    if not top_k and sampling.top_p == 1:
        return probs
    ranked = probs.topk(top_k).values if top_k else _descending(probs)
    least = ranked[:, -1:]
    if sampling.top_p < 1:
        mass = ranked.cumsum(-1)
        least = ranked.gather(1, (mass < sampling.top_p * mass[:, -1:]).sum(-1, keepdim=True))
    return probs * (probs >= least)


def _descending(probs: torch.Tensor) -> torch.Tensor:
    if probs.is_cpu:  # numpy's sort uses vector instructions, and finds no indices
        return torch.from_numpy(np.sort(probs.numpy())).flip(1)
    return probs.sort(descending=True).values


@torch.compiler.disable  # it counts on integers wrapping around, which compiled code may take for impossible
def _uniform(keys: torch.Tensor, count: int) -> torch.Tensor:
    """[rows, count] in (0, 1): SplitMix64's output from each key, in float64."""
    state = _mix(keys)[:, None] + torch.arange(1, count + 1, device=keys.device) * _signed(0x9E3779B97F4A7C15)
    return (_shifted(_mix(state), 12).double() + 0.5) / 2**52


def _mix(x: torch.Tensor) -> torch.Tensor:
    x = (x ^ _shifted(x, 30)) * _signed(0xBF58476D1CE4E5B9)
    x = (x ^ _shifted(x, 27)) * _signed(0x94D049BB133111EB)
    return x ^ _shifted(x, 31)


def _shifted(x: torch.Tensor, bits: int) -> torch.Tensor:
    """A shift that fills with zeros, which torch has for no signed type."""
    return (x >> bits) & (2 ** (64 - bits) - 1)


def _signed(constant: int) -> int:
    return constant - 2**64
