"""Transformers models that take packed batches, and give one output for each of a batch's reads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, TypeVar

import deepspeed
import torch
import torch.nn.functional as F
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from tercet.config.base import Optimization
from tercet.data.packing import PackedBatch
from tercet.models import attention
from tercet.models.compiling import compile_layers, compiled
from tercet.models.linear import linear
from tercet.models.lora import adapter_off, add_lora
from tercet.runtime import shards

Result = TypeVar("Result")

# Logits that exist at one time.
CHUNK_ELEMENTS = {"cpu": 2**24, "cuda": 2**28}


class PackedModel(torch.nn.Module):
    """Starts on the model's stock attention, over padded rows. The parity probe moves it to the packed path."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.packed = self.is_compiled = False
        self.text_config = model.config.get_text_config()
        # Torch's fused attention has no soft cap, and transformers then leaves the cap out in silence.
        softcaps = getattr(self.text_config, "attn_logit_softcapping", None)
        self.stock_attention = "eager" if softcaps else model.config._attn_implementation
        self.set_packed(False)
        self.lora: Any = None
        """peft's settings, if the model has LoRA layers."""
        self.lora_flags: Optimization | None = None
        # ZeRO-3 gathers a layer's weights when it is called, and the head's are used without calling it.
        for parameter in filter(shards.is_sharded, self.head.parameters()):
            deepspeed.zero.register_external_parameter(self, parameter)

    def forward(self, batch: PackedBatch | Callable[[], Any], **options: Any) -> Any:
        return batch() if callable(batch) else self.outputs(batch, **options)

    def run(self, task: Callable[[], Result]) -> Result:
        """Does other work with the layers as one forward pass, which is what ZeRO-3 keeps its books by."""
        results = []
        self(lambda: results.append(task()))  # its hooks take only tensors for outputs
        return results[0]

    def outputs(self, batch: PackedBatch) -> torch.Tensor:
        raise NotImplementedError

    @property
    def head(self) -> Any:
        return self.model.score if hasattr(self.model, "score") else self.model.get_output_embeddings()

    @property
    def is_sharded(self) -> bool:
        return shards.is_sharded(next(self.parameters()))

    def add_lora(self, flags: Optimization) -> None:
        self.lora, self.lora_flags = add_lora(self.model, flags), flags

    @property
    def backbone(self) -> Any:
        """The model without its head. `base_model` misses it in some families."""
        return next(child for child in self.model.children() if isinstance(child, transformers.PreTrainedModel))

    def set_packed(self, packed: bool) -> None:
        self.packed = packed
        self.model.set_attn_implementation(attention.NAME if packed else self.stock_attention)

    def enable_compiling(self) -> None:
        self.is_compiled = True
        compile_layers(self.model)

    def fused(self, function: Callable[..., Result]) -> Callable[..., Result]:
        """Compiled, if the layers are."""
        return compiled(function) if self.is_compiled else function

    def enable_checkpointing(self) -> None:
        # Transformers 5.17 has only the second name, and later releases warn about it.
        enable = getattr(self.model, "activation_checkpointing_enable", self.model.gradient_checkpointing_enable)
        enable({"use_reentrant": False})

    @contextmanager
    def stock(self) -> Iterator[Any]:
        """The transformers model, with its own attention."""
        packed = self.packed
        self.set_packed(False)
        try:
            yield self.model
        finally:
            self.set_packed(packed)

    def run_layers(
        self, tokens: torch.Tensor, positions: torch.Tensor, layout: attention.Whole | attention.Step
    ) -> torch.Tensor:
        """[tokens, hidden], on the packed path."""
        # With a cache object of its own, transformers would build masks.
        out = self.backbone(input_ids=tokens[None], position_ids=positions[None], use_cache=False, layout=layout)
        return out.last_hidden_state[0]

    def hidden(self, batch: PackedBatch) -> torch.Tensor:
        """[reads, hidden]"""
        if self.packed:
            return self.run_layers(batch.tokens, batch.positions, attention.Whole(batch))[batch.reads]
        return run_padded(self.backbone, batch, "last_hidden_state")


def run_padded(model: Any, batch: PackedBatch, output: str) -> torch.Tensor:
    """A stock forward pass over right-padded rows, and its named output at the batch's reads."""
    whole = batch.tokens if batch.expand is None else batch.tokens[batch.expand]
    tokens = pad_sequence(list(whole.split(batch.lengths)), batch_first=True)
    mask = torch.arange(tokens.shape[1], device=tokens.device) < batch.bounds.diff()[:, None]
    out = getattr(model(input_ids=tokens, attention_mask=mask.long(), use_cache=False), output)
    reads = batch.reads if batch.contract is None else batch.contract[batch.reads]
    return out[mask.nonzero()[reads].unbind(1)]


class Policy(PackedModel):
    """A language model. It gives the log-prob of the token after each read."""

    def __init__(self, model: Any, temperature: float = 1.0) -> None:
        super().__init__(model)
        self.temperature = temperature
        self.stock_head = False
        """Set by the probe if `logits` is not what the model does, and only its whole forward pass will serve."""
        config = self.text_config
        self.scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        self.softcap = getattr(config, "final_logit_softcapping", None)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """[tokens, vocabulary], in fp32, before the temperature."""
        logits = linear(hidden, self.head.weight, self.head.bias).float()
        if self.scale != 1:
            logits = logits * self.scale
        return self.softcap * torch.tanh(logits / self.softcap) if self.softcap else logits

    def distribution(self, hidden: torch.Tensor, temperature: float | None = None) -> torch.Tensor:
        """[tokens, vocabulary]: log-probs, at the policy's own temperature by default. Sampler and trainer use it."""
        temperature = temperature or self.temperature
        logits = hidden.float() if self.stock_head else self.logits(hidden)
        return (logits if temperature == 1 else logits / temperature).log_softmax(-1)

    def outputs(
        self,
        batch: PackedBatch,
        entropy: Literal["measured", "trained"] | None = None,
        temperature: float | None = None,
    ) -> torch.Tensor:
        """[reads]; with the entropy, [reads, 2]."""
        hidden = run_padded(self.model, batch, "logits") if self.stock_head else self.hidden(batch)
        size = max(1, CHUNK_ELEMENTS[hidden.device.type] // self.text_config.vocab_size)
        *chunks, last = zip(hidden.split(size), batch.labels.split(size), strict=True)
        read = partial(self.fused(Policy._read), self, entropy=entropy, temperature=temperature)
        # The backward pass recomputes the logits of each chunk but the last, with which it starts. So nothing of size
        # tokens x vocabulary is kept.
        again = partial(checkpoint, read, use_reentrant=False, preserve_rng_state=False)
        return torch.cat([*(again(*chunk) for chunk in chunks), read(*last)])

    def _read(
        self, hidden: torch.Tensor, labels: torch.Tensor, entropy: str | None, temperature: float | None
    ) -> torch.Tensor:
        logprobs = self.distribution(hidden, temperature)
        chosen = logprobs.gather(1, labels[:, None])[:, 0]
        if not entropy:
            return chosen
        logprobs = logprobs if entropy == "trained" else logprobs.detach()
        return torch.stack([chosen, -(logprobs.exp() * logprobs).sum(-1)], 1)


class Scorer(PackedModel):
    """A reward model or a critic. It gives one number at each read."""

    def __init__(self, model: Any, label: int = 0) -> None:
        super().__init__(model)
        self.label = label
        self.offset = 0.0
        """Subtracted from the output, since transformers' score head has no bias."""

    def outputs(self, batch: PackedBatch, head: torch.Tensor | None = None) -> torch.Tensor:
        """[reads], in fp32. `head` stands in for the model's own weights and offset."""
        weight, offset = (self.head.weight, self.offset) if head is None else (head, 0.0)
        return F.linear(self.hidden(batch).float(), weight.float())[:, self.label] - offset

    def copy_of_head(self) -> torch.Tensor:
        with shards.gathered([self.head.weight]):
            return self.head.weight.detach().to(torch.float32, copy=True)


class Unadapted:
    """A model under LoRA as it was before training: with the adapter off, and with a copy of the head that it had."""

    def __init__(self, model: PackedModel) -> None:
        self.model, self.packed, self.is_sharded = model, model.packed, model.is_sharded
        self.options = {"head": model.copy_of_head()} if isinstance(model, Scorer) else {}

    def __call__(self, batch: PackedBatch) -> torch.Tensor:
        with adapter_off(self.model):
            return self.model(batch, **self.options)


Reader = PackedModel | Unadapted
