"""Tercet's decoder: generation from a static KV cache, with the model's own layers.

The rows being written hold the cache's first slots. A finished row gives its slot to the last one, and waiting
prompts take the slots behind. Every tensor that a step touches has a fixed address, so on a GPU a step is one
replay of a CUDA graph.
"""

import itertools
import warnings
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch

from tercet.data.packing import Tokens, micro_batches, pack
from tercet.models.attention import Cache, Step, Whole
from tercet.models.packed import Policy
from tercet.rollout.sampling import Answers, Sampling, Watch, sample

# How many steps a GPU is given before the host waits to see which rows have finished.
STEPS_PER_LOOK = 16


class Decoder:
    """Lives for one rollout, so that the cache's memory is free for training."""

    def __init__(
        self, policy: Policy, sampling: Sampling, slots: int, longest_prompt: int, budget: int, capture: bool = True
    ) -> None:
        self.policy, self.sampling, self.budget = policy, sampling, budget
        self.device = policy.head.weight.device
        self.cache = Cache(slots, longest_prompt + sampling.max_tokens)
        self.fixed_shapes = self.wants_graph = capture and self.device.type == "cuda"
        """Whether a step runs over every slot, in use or not, as a graph must."""
        self.graph: torch.cuda.CUDAGraph | None = None
        self.stop_tokens = torch.tensor(sampling.stop_tokens, dtype=torch.long, device=self.device)
        self.query_bounds = torch.arange(slots + 1, dtype=torch.int32, device=self.device)
        self.key_bounds = self.query_bounds * self.cache.capacity

        self.rows: list[int] = []
        """The prompt that each slot in use is answering."""
        self.keys, self.last, self.positions, self.lengths = self._zeros(4, slots)
        self.writing = self._zeros(slots).bool()
        # The spare column takes what a row writes between its end and the host's next look.
        self.tokens = self._zeros(slots, sampling.max_tokens + 1)
        self.logprobs = self.tokens.float()

    @torch.no_grad()
    def generate(self, prompts: Sequence[np.ndarray], keys: Sequence[int], watch: Watch | None = None) -> Answers:
        """Each answer depends on its prompt and its key alone."""
        tokens = self._zeros(len(prompts), self.sampling.max_tokens)
        answers = Answers(tokens, self._zeros(len(prompts)), tokens.float())
        waiting = list(range(len(prompts)))
        while waiting or self.rows:
            free = self.cache.slots - len(self.rows)
            if waiting and free:
                self._admit(waiting[:free], prompts, keys)
                del waiting[:free]
            else:
                self._advance()
            if watch:
                watch(self.tokens[0, : int(self.lengths[0])].tolist())
            self._retire(answers)
        return answers

    def _admit(self, rows: list[int], prompts: Sequence[np.ndarray], keys: Sequence[int]) -> None:
        """Prefills free slots, and samples their first tokens. A prompt with several answers is computed once."""
        groups = [list(group) for _, group in itertools.groupby(rows, lambda row: prompts[row].tobytes())]
        for chosen in filter(None, micro_batches([len(prompts[group[0]]) for group in groups], self.budget, 1)):
            packed = [tuple(_read_at_end(prompts[row]) for row in groups[index]) for index in chosen]
            admitted = [row for index in chosen for row in groups[index]]
            slots = slice(len(self.rows), len(self.rows) + len(admitted))
            self.rows += admitted
            batch = pack(packed, self.device)
            places = [slot * self.cache.capacity + np.arange(n) for slot, n in enumerate(batch.lengths, slots.start)]
            layout = Whole(batch, self.cache, torch.from_numpy(np.concatenate(places)).to(self.device))
            self.keys[slots] = torch.tensor([keys[row] for row in admitted], device=self.device)
            self.positions[slots], self.lengths[slots], self.writing[slots] = batch.positions[batch.reads], 0, True
            self._write(slots, self.policy.run_layers(batch.tokens, batch.positions, layout)[batch.reads])

    def _advance(self) -> None:
        if not self.fixed_shapes:
            self._step(len(self.rows), int(self.positions[: len(self.rows)].max()) + 1)
            return
        if self.wants_graph:
            self.wants_graph = False
            self._capture()
        most_left = self.sampling.max_tokens - int(self.lengths[: len(self.rows)].min())
        for _ in range(min(STEPS_PER_LOOK, most_left)):
            if self.graph:
                self.graph.replay()
            else:
                self._step(self.cache.slots, self.cache.capacity)

    def _capture(self) -> None:
        """A real step warms the kernels up, and shows whether the model waits for the host, as no graph can."""
        if self.policy.is_compiled:  # tuning new kernels waits for the host too, but only once
            self._step(self.cache.slots, self.cache.capacity)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self._step(self.cache.slots, self.cache.capacity)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            return
        graph = torch.cuda.CUDAGraph()
        # A capture that fails has run nothing, but leaves its own stream current; the outer block undoes that.
        # NCCL's watchdog thread queries the device meanwhile, which the default mode takes for an error.
        with suppress(RuntimeError), torch.cuda.stream(torch.cuda.current_stream()):
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self._step(self.cache.slots, self.cache.capacity)
            self.graph = graph

    def _step(self, rows: int, longest: int) -> None:
        positions, bounds = self.positions[:rows], (self.query_bounds[: rows + 1], self.key_bounds[: rows + 1])
        layout = Step(self.cache, self.key_bounds[:rows] + positions, (positions + 1).int(), longest, *bounds)
        self._write(slice(rows), self.policy.run_layers(self.last[:rows], positions, layout))

    def _write(self, slots: slice, hidden: torch.Tensor) -> None:
        """Adds a token to each slot that is still writing."""
        lengths, writing = self.lengths[slots], self.writing[slots]
        tokens, logprobs = self.policy.fused(_draw)(self.policy, hidden, self.keys[slots] + lengths, self.sampling)
        self.tokens[slots].scatter_(1, lengths[:, None], tokens)
        self.logprobs[slots].scatter_(1, lengths[:, None], logprobs)
        self.last[slots].copy_(tokens[:, 0])
        self.positions[slots].add_(writing)
        lengths.add_(writing)
        writing.logical_and_((tokens != self.stop_tokens).all(1) & (lengths < self.sampling.max_tokens))

    def _retire(self, answers: Answers) -> None:
        assert answers.logprobs is not None
        finished = (~self.writing[: len(self.rows)]).nonzero()[:, 0].tolist()
        lengths, positions = (self.lengths.tolist(), self.positions.tolist()) if finished else ([], [])
        for slot in reversed(finished):
            row, length, last = self.rows[slot], lengths[slot], len(self.rows) - 1
            answers.lengths[row] = length
            answers.tokens[row, :length] = self.tokens[slot, :length]
            answers.logprobs[row, :length] = self.logprobs[slot, :length]
            if slot != last:
                state = self.keys, self.last, self.positions, self.lengths, self.writing, self.tokens, self.logprobs
                for tensor in (*state, *(cached[:, : positions[last]] for cached in self.cache.tensors())):
                    tensor[slot] = tensor[last]
                self.rows[slot], positions[slot] = self.rows[last], positions[last]
            self.writing[last], self.positions[last] = False, 0
            self.rows.pop()

    def _zeros(self, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.long, device=self.device)


def _draw(policy: Policy, hidden: torch.Tensor, keys: torch.Tensor, sampling: Sampling) -> tuple[torch.Tensor, ...]:
    """A token and its log-prob, each [rows, 1]."""
    logprobs = policy.distribution(hidden)
    tokens = sample(logprobs, keys, sampling)[:, None]
    return tokens, logprobs.gather(1, tokens)


def _read_at_end(prompt: np.ndarray) -> Tokens:
    return Tokens(prompt, np.array([len(prompt) - 1]))
