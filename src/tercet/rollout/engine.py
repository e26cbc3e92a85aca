"""The actor: one DeepSpeed hybrid engine whose weights both train and generate."""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from deepspeed import DeepSpeedEngine, DeepSpeedHybridEngine
from deepspeed.runtime.rollout import HybridEngineRollout, RolloutRequest, SamplingConfig
from torch.nn.utils.rnn import pad_sequence

from tercet.data.packing import Tokens, pack
from tercet.models.packed import Policy
from tercet.models.probe import close
from tercet.rollout.decoder import Decoder
from tercet.rollout.sampling import Answers, Sampling, sample
from tercet.runtime import ranks

CACHE_SHARE_OF_FREE_MEMORY = 0.5
# The sampler holds about this many bytes for each row and each token of the vocabulary.
SAMPLER_BYTES = 32


class HybridEngine(DeepSpeedHybridEngine):
    """Puts Tercet's decoder where DeepSpeed's injected kernels, which fail on current transformers, would go."""

    module: Policy
    fast = False
    """Whether Tercet's decoder generates, or DeepSpeed's own rollout."""
    captured = False
    """Whether the decoder's step runs as a CUDA graph."""
    cache_bytes_per_token = 0

    def __init__(self, **arguments: Any) -> None:
        # The workspace serves only the injected kernels, and on a GPU making one would compile them all.
        with mock.patch("deepspeed.runtime.hybrid_engine.WorkspaceOp"):
            super().__init__(**arguments)

    def populate_all_inference_policies(self) -> None:
        self.inference_policies: dict[type, Any] = {}

    def eval(self) -> None:
        DeepSpeedEngine.eval(self)  # the hybrid engine's own prints timings

    @torch.no_grad()
    def use_decoder(self) -> bool:
        """Turns to Tercet's decoder if its log-probs are the trainer's on every rank, and says whether it has."""
        if not self.module.packed:
            return False
        prompts = [np.arange(1, 8), np.arange(9, 11)]
        decoder = Decoder(self.module, Sampling(4, []), len(prompts), len(prompts[0]), budget=16)
        self.eval()
        answers = decoder.generate(prompts, [0, 2**32])
        self.train()
        assert answers.logprobs is not None
        rows = [(with_answer(p, a),) for p, a in zip(prompts, answers.tokens.cpu().numpy(), strict=True)]
        expected = self.module(pack(rows, self.device))
        self.cache_bytes_per_token = sum(tensor[0, 0].nbytes for tensor in decoder.cache.tensors())
        self.captured = decoder.graph is not None
        self.fast = bool(ranks.smallest(close(answers.logprobs.flatten(), expected, self.module.model.dtype)))
        return self.fast

    @torch.no_grad()
    def generate(self, prompts: Sequence[np.ndarray], sampling: Sampling, seed: Sequence[int], budget: int) -> Answers:
        """Each rank answers its part of the prompts, and all ranks get all answers."""
        keys = np.random.default_rng(seed).integers(2**62, size=len(prompts)).tolist()
        mine = ranks.my_part(len(prompts))
        tokens = torch.zeros(len(prompts), sampling.max_tokens, dtype=torch.long, device=self.device)
        lengths, logprobs = tokens[:, 0].clone(), tokens.float() if self.fast else None
        if prompts[mine]:
            self.eval()
            backend = self._with_decoder if self.fast else self._with_deepspeed
            own = backend(prompts[mine], keys[mine], sampling, budget)
            self.train()
            tokens[mine], lengths[mine] = own.tokens, own.lengths
            if logprobs is not None and own.logprobs is not None:
                logprobs[mine] = own.logprobs
        return Answers(ranks.total(tokens), ranks.total(lengths), None if logprobs is None else ranks.total(logprobs))

    def _with_decoder(self, prompts: Sequence[np.ndarray], keys: list[int], sampling: Sampling, budget: int) -> Answers:
        longest = max(map(len, prompts))
        slot_bytes = (longest + sampling.max_tokens) * self.cache_bytes_per_token
        slot_bytes += SAMPLER_BYTES * self.module.text_config.vocab_size
        slots = max(1, min(len(prompts), int(CACHE_SHARE_OF_FREE_MEMORY * ranks.free_memory() / slot_bytes)))
        return Decoder(self.module, sampling, slots, longest, budget, self.captured).generate(prompts, keys)

    def _with_deepspeed(
        self, prompts: Sequence[np.ndarray], keys: list[int], sampling: Sampling, budget: int
    ) -> Answers:
        # Its cache holds every row that it is given, so it is given a number that the budget can prefill.
        size = max(1, 4 * budget // (max(map(len, prompts)) + sampling.max_tokens))
        tokenizer = SimpleNamespace(pad_token_id=sampling.stop_tokens[0], eos_token_id=sampling.stop_tokens[0])
        # It would apply the rest of the checkpoint's settings, such as a repetition penalty.
        plain = transformers.GenerationConfig(eos_token_id=sampling.stop_tokens, use_cache=True)
        parts = []
        with self.module.stock() as model, mock.patch.object(model, "generation_config", plain):
            for start in range(0, len(prompts), size):
                request = _left_padded(prompts[start : start + size], tokenizer.pad_token_id, self.device)
                width, own_keys = request.prompt_ids.shape[1], torch.tensor(keys[start : start + size])
                draw = partial(_draw, own_keys.to(self.device) - width, self.module.temperature, sampling)
                generate = partial(model.generate, logits_processor=[draw])
                module = SimpleNamespace(config=model.config, generation_config=plain, generate=generate)
                rollout = HybridEngineRollout(SimpleNamespace(module=module), tokenizer)
                out = rollout.generate(request, SamplingConfig(sampling.max_tokens, temperature=0.0)).input_ids
                parts.append(torch.nn.functional.pad(out[:, width:], (0, width + sampling.max_tokens - out.shape[1])))
        tokens = torch.cat(parts)
        stops = torch.isin(tokens, tokens.new_tensor(sampling.stop_tokens)).long()
        in_answer = stops.cumsum(1) - stops == 0
        return Answers(tokens * in_answer, in_answer.sum(1), None)


def with_answer(prompt: np.ndarray, answer: np.ndarray) -> Tokens:
    """A prompt and its answer, read before each of the answer's tokens."""
    return Tokens(np.concatenate([prompt, answer]), len(prompt) - 1 + np.arange(len(answer)))


def _draw(
    keys: torch.Tensor, temperature: float, sampling: Sampling, tokens: torch.Tensor, logits: torch.Tensor
) -> torch.Tensor:
    """Leaves greedy search the one token that our sampler draws, so that no answer depends on its batch or rank."""
    drawn = sample((logits.float() / temperature).log_softmax(-1), keys + tokens.shape[1], sampling)
    return torch.zeros_like(logits).scatter_(1, drawn[:, None], 1.0)


def _left_padded(prompts: Sequence[np.ndarray], pad: int, device: torch.device) -> RolloutRequest:
    rows = [torch.tensor(prompt, dtype=torch.long, device=device) for prompt in prompts]
    tokens = pad_sequence(rows, batch_first=True, padding_value=pad, padding_side="left")
    return RolloutRequest(tokens, pad_sequence([torch.ones_like(row) for row in rows], True, padding_side="left"))
