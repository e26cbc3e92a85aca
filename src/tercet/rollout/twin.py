"""Generation under ZeRO-3, whose hooks make every forward pass a meeting of all ranks, even on gathered weights."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import transformers

from tercet.models.packed import Policy
from tercet.runtime import shards


class Twin:
    """A copy of the policy without hooks and without weights. For a rollout, it borrows the gathered ones."""

    def __init__(self, policy: Policy) -> None:
        self.policy, config = policy, copy.deepcopy(policy.model.config)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=policy.stock_attention)
            self.copy = Policy(model, policy.temperature)
            if policy.lora_flags:
                self.copy.add_lora(policy.lora_flags)
        self.copy.eval().set_packed(True)

    @contextmanager
    def gathered(self) -> Iterator[Policy]:
        """All ranks must enter. Inside, each may generate for as long as it likes."""
        with shards.gathered(self.policy.parameters()):
            self._borrow(lambda tensor: tensor.data)
            try:
                yield self.copy
            finally:
                self._borrow(lambda tensor: torch.empty_like(tensor, device="meta"))

    def _borrow(self, view: Callable[[torch.Tensor], torch.Tensor]) -> None:
        for name, module in self.policy.named_modules():
            target = self.copy.get_submodule(name)
            for key, parameter in module.named_parameters(recurse=False):
                setattr(target, key, torch.nn.Parameter(view(parameter), requires_grad=False))
            for key, buffer in module.named_buffers(recurse=False):
                setattr(target, key, view(buffer))
