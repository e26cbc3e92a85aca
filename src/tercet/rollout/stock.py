"""DeepSpeed's own rollout, on the model's stock attention and cache."""

import math
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from deepspeed.runtime.rollout import HybridEngineRollout, RolloutRequest, SamplingConfig
from torch.nn.utils.rnn import pad_sequence

from tercet.rollout.sampling import Answers, Sampling, Watch, sample
from tercet.runtime import ranks


def generate(
    engine: Any, prompts: Sequence[np.ndarray], keys: list[int], sampling: Sampling, budget: int, watch: Watch | None
) -> Answers:
    """Answers this rank's part of the prompts."""
    mine, policy = range(len(prompts))[ranks.my_part(len(prompts))], engine.module
    # Its cache holds every row that it is given, so it is given a number that the budget can prefill.
    size = max(1, 4 * budget // (max(map(len, prompts)) + sampling.max_tokens))
    tokenizer = SimpleNamespace(pad_token_id=sampling.stop_tokens[0], eos_token_id=sampling.stop_tokens[0])
    # It would apply the rest of the checkpoint's settings, such as a repetition penalty.
    plain = transformers.GenerationConfig(eos_token_id=sampling.stop_tokens, use_cache=True)
    in_step = {name: getattr(engine, name) for name in ("optimizer", "zero_optimization_partition_weights")}
    parts = []
    with policy.stock() as model, mock.patch.object(model, "generation_config", plain):
        # Under ZeRO-3 every rank has to make every call, so one that has run out of prompts repeats the first.
        for start in range(0, math.ceil(len(prompts) / ranks.count()), size):
            rows = mine[start : start + size] or range(1)
            request = _left_padded([prompts[row] for row in rows], tokenizer.pad_token_id, engine.device)
            width, own_keys = request.prompt_ids.shape[1], torch.tensor([keys[row] for row in rows])
            draw = partial(_draw, own_keys.to(engine.device), width, policy.temperature, sampling, watch)
            drawing = partial(model.generate, logits_processor=[draw])
            module = SimpleNamespace(config=model.config, generation_config=plain, generate=drawing)
            rollout = HybridEngineRollout(SimpleNamespace(module=module, **in_step), tokenizer)
            out = policy.run(partial(rollout.generate, request, SamplingConfig(sampling.max_tokens, 0.0))).input_ids
            parts.append(torch.nn.functional.pad(out[:, width:], (0, width + sampling.max_tokens - out.shape[1])))
    tokens = torch.cat(parts)[: len(mine)]
    stops = torch.isin(tokens, tokens.new_tensor(sampling.stop_tokens)).long()
    in_answer = stops.cumsum(1) - stops == 0
    return Answers(tokens * in_answer, in_answer.sum(1), None)


def _draw(
    keys: torch.Tensor,
    width: int,
    temperature: float,
    sampling: Sampling,
    watch: Watch | None,
    tokens: torch.Tensor,
    logits: torch.Tensor,
) -> torch.Tensor:
    """Leaves greedy search the one token that our sampler draws, so that no answer depends on its batch or rank."""
    drawn = sample((logits.float() / temperature).log_softmax(-1), keys + tokens.shape[1] - width, sampling)
    if watch:
        watch([*tokens[0, width:].tolist(), int(drawn[0])])
    return torch.zeros_like(logits).scatter_(1, drawn[:, None], 1.0)


def _left_padded(prompts: Sequence[np.ndarray], pad: int, device: torch.device) -> RolloutRequest:
    rows = [torch.tensor(prompt, dtype=torch.long, device=device) for prompt in prompts]
    tokens = pad_sequence(rows, batch_first=True, padding_value=pad, padding_side="left")
    return RolloutRequest(tokens, pad_sequence([torch.ones_like(row) for row in rows], True, padding_side="left"))
