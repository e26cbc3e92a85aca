"""The actor: one DeepSpeed hybrid engine whose weights both train and generate."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest import mock

import numpy as np
import torch
from deepspeed import DeepSpeedEngine, DeepSpeedHybridEngine

from tercet.data.packing import Tokens, pack
from tercet.models.packed import Policy
from tercet.models.probe import close
from tercet.rollout import stock
from tercet.rollout.decoder import Decoder
from tercet.rollout.sampling import Answers, Sampling, Watch
from tercet.rollout.twin import Twin
from tercet.runtime import ranks

CACHE_SHARE_OF_FREE_MEMORY = 0.5
# The sampler holds about this many bytes for each row and each token of the vocabulary.
SAMPLER_BYTES = 32


class Generator:
    """Answers prompts with a policy's weights, be they in training or frozen."""

    module: Policy
    device: torch.device
    zero_optimization_partition_weights: Callable[[], bool]
    fast = False
    """Whether Tercet's decoder generates, or DeepSpeed's own rollout."""
    captured = False
    """Whether the decoder's step runs as a CUDA graph."""
    cache_bytes_per_token = 0
    twin: Twin | None = None

    @torch.no_grad()
    def use_decoder(self) -> bool:
        """Turns to Tercet's decoder if its log-probs are the trainer's on every rank, and says whether it has."""
        if not self.module.packed:
            return False
        if self.zero_optimization_partition_weights():
            self.twin = Twin(self.module)
        prompts = [np.arange(1, 8), np.arange(9, 11)]
        with self._for_inference() as policy:
            decoder = Decoder(policy, Sampling(4, []), len(prompts), len(prompts[0]), budget=16)
            answers = decoder.generate(prompts, [0, 2**32])
        assert answers.logprobs is not None
        rows = [(with_answer(p, a),) for p, a in zip(prompts, answers.tokens.cpu().numpy(), strict=True)]
        expected = self.module(pack(rows, self.device))
        self.cache_bytes_per_token = sum(tensor[0, 0].nbytes for tensor in decoder.cache.tensors())
        self.captured = decoder.graph is not None
        self.fast = bool(ranks.smallest(close(answers.logprobs.flatten(), expected, self.module.model.dtype)))
        self.twin = self.twin if self.fast else None
        return self.fast

    @torch.no_grad()
    def generate(
        self,
        prompts: Sequence[np.ndarray],
        sampling: Sampling,
        seed: Sequence[int],
        budget: int,
        watch: Watch | None = None,
    ) -> Answers:
        """Each rank answers its part of the prompts, and all ranks get all answers."""
        keys, mine = (
            np.random.default_rng(seed).integers(2**62, size=len(prompts)).tolist(),
            ranks.my_part(len(prompts)),
        )
        with self._for_inference() as policy:
            if self.fast:
                own = self._decoder(policy, prompts[mine], sampling, budget).generate(prompts[mine], keys[mine], watch)
            else:
                own = stock.generate(self, prompts, keys, sampling, budget, watch)

        def of_all_ranks(part: torch.Tensor) -> torch.Tensor:
            whole = part.new_zeros(len(prompts), *part.shape[1:])
            whole[mine] = part
            return ranks.total(whole)

        logprobs = None if own.logprobs is None else of_all_ranks(own.logprobs)
        return Answers(of_all_ranks(own.tokens), of_all_ranks(own.lengths), logprobs)

    def _for_inference(self) -> AbstractContextManager[Policy]:
        return nullcontext(self.module)

    def _decoder(self, policy: Policy, prompts: Sequence[np.ndarray], sampling: Sampling, budget: int) -> Decoder:
        longest = max(map(len, prompts), default=1)
        slot_bytes = (longest + sampling.max_tokens) * self.cache_bytes_per_token
        slot_bytes += SAMPLER_BYTES * policy.text_config.vocab_size
        slots = max(1, min(len(prompts), int(CACHE_SHARE_OF_FREE_MEMORY * ranks.free_memory() / slot_bytes)))
        return Decoder(policy, sampling, slots, longest, budget, self.captured)


class HybridEngine(Generator, DeepSpeedHybridEngine):
    """Puts Tercet's decoder where DeepSpeed's injected kernels, which fail on current transformers, would go."""

    def __init__(self, **arguments: Any) -> None:
        # The workspace serves only the injected kernels, and on a GPU making one would compile them all.
        with mock.patch("deepspeed.runtime.hybrid_engine.WorkspaceOp"):
            super().__init__(**arguments)

    def populate_all_inference_policies(self) -> None:
        self.inference_policies: dict[type, Any] = {}

    def eval(self) -> None:
        DeepSpeedEngine.eval(self)  # the hybrid engine's own prints timings

    @contextmanager
    def _for_inference(self) -> Iterator[Policy]:
        self.eval()
        with self.twin.gathered() if self.twin else nullcontext(self.module) as policy:
            yield policy
        self.train()


class Frozen(Generator):
    """A whole policy that only generates. It needs no engine, beyond what DeepSpeed's rollout asks one about."""

    optimizer = None

    def __init__(self, policy: Policy) -> None:
        self.module, self.device = policy, ranks.device()
        self.zero_optimization_partition_weights = lambda: False


def with_answer(prompt: np.ndarray, answer: np.ndarray) -> Tokens:
    """A prompt and its answer, read before each of the answer's tokens."""
    return Tokens(np.concatenate([prompt, answer]), len(prompt) - 1 + np.arange(len(answer)))
