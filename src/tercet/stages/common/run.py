"""A prepared run: it prints its plan, claims its folder and starts its models."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Generic, TypeVar

import torch

from tercet.config.base import StepConfig
from tercet.config.deepspeed import OWN_KEYS, read_settings
from tercet.config.errors import NothingToDo, UsageError
from tercet.data.cache import Lazy, chained
from tercet.data.encoded import encode_examples, mixed
from tercet.data.layouts import Example
from tercet.data.order import evenly_spaced
from tercet.data.packing import token_count
from tercet.data.splits import Selection, cache_of
from tercet.data.template import Template
from tercet.data.tokens import Encoder, Question
from tercet.models.compiling import wants_compiling
from tercet.models.loading import load_policy, sharding
from tercet.models.memory import USABLE_SHARE, Estimate, Role, can_gather, estimate, peak
from tercet.models.packed import PackedModel, Policy, Reader, Unadapted
from tercet.models.probe import choose_path
from tercet.runtime import output, ranks, shards
from tercet.runtime.checkpoints import Saved
from tercet.runtime.engine import Engine, Settings, engine_settings, shard_frozen, start_engine
from tercet.runtime.failures import explained
from tercet.runtime.log import RunLog, say
from tercet.runtime.manifest import Manifest
from tercet.runtime.text import losses

Config = TypeVar("Config", bound=StepConfig)
Encoded = TypeVar("Encoded")


@dataclass
class Run(Generic[Config]):
    config: Config
    """With the `auto` choices made."""
    roles: dict[str, Role]
    template: Template
    selection: Selection
    manifest: Manifest
    start: Saved
    """Where this try begins: at step 0, or at a checkpoint."""
    row_tokens: float = 0.0
    """A training row's mean length, once the rows are encoded."""
    planned_work: float = 0.0
    """Weights times the tokens that a rank will train on, once the run has started."""

    @property
    def folder(self) -> Path:
        return Path(self.config.output_dir)

    @property
    def budget(self) -> int:
        assert self.config.max_tokens_per_micro_batch
        return self.config.max_tokens_per_micro_batch

    def encode(
        self, encode: Callable[[Encoder, Example], Encoded], limit: int | None, flag: str
    ) -> tuple[Sequence[Encoded], list[Encoded]]:
        """The training rows, which stay on the disk, and the held-out rows.

        Says what the limit, which `flag` sets, has cost.
        """
        assert limit
        config, selection = self.config, self.selection
        for topic, note in selection.notes:
            say(topic, note)
        sides = []
        for name, parts in (("training", selection.train_parts), ("held-out", selection.held_out_parts)):
            encoded = [encode_examples(part, encode, self.template, limit, cache_of(config)) for part in parts]
            lost = losses(sum((each.counts for each in encoded), Counter[str]()))
            sides.append(chained([each.rows for each in encoded]))
            if not sides[0]:
                raise UsageError(f"No training row is left at {flag} {limit}{lost}. Raise the limit, or mend the rows.")
            say("rows", f"{len(sides[-1]):,} {name}, of up to {limit:,} tokens{lost}")
            if config.data_weights and name == "training":
                sides[0] = self._mixed([each.rows for each in encoded])
        few: list[Any] = evenly_spaced(sides[0], 100)
        self.row_tokens = fmean(len(row.tokens) if isinstance(row, Question) else token_count([row]) for row in few)
        if not sides[1]:
            flags = [name for name in asdict(self.config) if name.startswith("eval_")]
            say_idle(self.config, dict.fromkeys(flags, "there are no held-out rows, so the run does not evaluate"))
        return sides[0], list(sides[1])

    def _mixed(self, parts: list[Lazy[Encoded]]) -> Lazy[Encoded]:
        names = self.config.data_path
        weighted = mixed(parts[: len(names)], self.config.data_weights)
        for name, before, after in zip(names, parts, weighted, strict=False):
            say("mix", f"{name}: a pass takes {len(after):,} rows from its {len(before):,}")
        return chained(weighted + parts[len(names) :])

    def length(self, rows: int, size: int) -> int:
        """The run's last step, if each step takes `size` of the rows."""
        config, start = self.config, self.start
        steps = config.max_steps or start.step + math.ceil((config.num_train_epochs * rows - start.rows) / size)
        if steps < start.step:
            raise UsageError(f"{self.folder} has reached step {start.step}, past this run's end. Make the run longer.")
        return steps

    @contextmanager
    def started(self, steps: int) -> Iterator[RunLog]:
        """Ends the plan, holds the output folder, and opens the log. Weights are loaded after this."""
        self._announce()
        # An answer is taken to be half as long as its limit.
        tokens = self.row_tokens + (getattr(self.config, "max_answer_seq_len", None) or 0) / 2
        weights = sum(role.skeleton.num_parameters() for role in self.roles.values() if role.trained)
        self.planned_work = weights * steps * self.start.global_batch[0] * tokens / ranks.count()
        output.check(self.config, self.start.step)
        if self.config.dry_run:
            say("dry run", "the checks have passed, and no weights were loaded")
            raise NothingToDo
        ranks.gathered(None)  # every rank has looked at the folder before it changes
        with ranks.leaving_on_error(), explained("start-up, evaluation or saving"), ExitStack() as stack:
            if ranks.is_main():
                stack.enter_context(output.claim(self.config, self.manifest.fingerprint, self.start.step))
            yield stack.enter_context(RunLog(self.folder, steps, self.config.enable_tensorboard, self.start.step))
        say("saved", str(self.folder))

    def loading(self, name: str) -> AbstractContextManager[None]:
        """A model that ZeRO-3 will hold is sharded as it loads."""
        return sharding(self._settings(name))

    def train(self, name: str, model: PackedModel, updates: int, kind: type[Engine]) -> Engine:
        config, optimization = self.config, self.config.optimization(self.roles[name].prefix)
        if (config.num_warmup_steps or 0) >= updates and config.lr_scheduler_type != "constant":
            say("warning", f"the {name}'s {updates} updates end before --num_warmup_steps reaches the learning rate")
        if optimization.lora_dim:
            torch.manual_seed(config.seed)
            model.add_lora(optimization)
        if optimization.gradient_checkpointing:
            model.enable_checkpointing()
        engine = start_engine(kind, model, self._settings(name), config, optimization, updates)
        engine.train()  # dropout is off in the config, and `eval` would turn gradient checkpointing off
        self._choose_path(name, model, f"learning rate {optimization.learning_rate:g}")
        return engine

    def freeze(self, name: str, model: PackedModel) -> None:
        model.requires_grad_(False).eval()
        if self.roles[name].stage(self.config) == 3:
            shard_frozen(model, self._settings(name))
        self._choose_path(name, model, "frozen")

    def reference(self, policy: Policy) -> Reader:
        """The policy as it started."""
        if policy.lora:
            say("reference", "the same weights, with the adapter off")
            return Unadapted(policy)
        with self.loading("reference"):
            reference = load_policy(self.roles["reference"].checkpoint, self.config.dtype, policy.temperature)
        self.freeze("reference", reference)
        return reference

    def can_gather(self, name: str) -> bool:
        return can_gather(self.roles[name], self.config, self._estimates(), ranks.smallest(ranks.total_memory()))

    def _choose_path(self, name: str, model: PackedModel, role: str) -> None:
        reason = choose_path(model)
        path = f"stock padded attention, since {reason}" if reason else "packed"
        if wants_compiling(self.config, ranks.device().type, self.planned_work):
            if reason or model.is_sharded:
                path += ", not compiled" + " under ZeRO 3" * model.is_sharded
            else:
                model.enable_compiling()
                path += ", compiled"
        size = sum(shards.shape(parameter).numel() for parameter in model.parameters())
        say(name, f"{model.model.name_or_path}: {size / 1e6:,.1f}M parameters, {role}, {path}")

    def _estimates(self) -> list[Estimate]:
        tokens, device = max(self.budget, self.config.longest_row), ranks.device().type
        return [estimate(role, self.config, tokens, ranks.count(), device) for role in self.roles.values()]

    def _settings(self, name: str) -> Settings:
        role = self.roles[name]
        offload = self.config.offload if role.trained else role.offloaded
        return engine_settings(self.config, role.stage(self.config), offload, role.trained)

    def _announce(self) -> None:
        config, device, memory = self.config, ranks.device().type, ranks.total_memory()
        say("compute", f"{ranks.count()} x {device}, {config.dtype}, micro-batches of up to {self.budget:,} tokens")
        estimates = self._estimates()
        say("memory", f"about {peak(estimates) / 2**30:.1f} of {memory / 2**30:.1f} GiB per rank")
        for role, each in zip(self.roles.values(), estimates, strict=True):
            self._settings(role.name)  # DeepSpeed checks them
            optimization, how = config.optimization(role.prefix), f"ZeRO stage {role.stage(config)}"
            how += f", LoRA rank {optimization.lora_dim}" * bool(role.trained and optimization.lora_dim)
            how += ", gradient checkpointing" * (role.trained and optimization.gradient_checkpointing)
            sizes = ", ".join(f"{part} {size / 2**30:.2f}" for part, size in asdict(each).items() if size)
            say("", f"{role.name}: {sizes} ({how})")
        if peak(estimates) > USABLE_SHARE * memory:
            say("warning", "this may not fit: add GPUs, LoRA or --offload, or shorten the length limits")
        say_idle(config, config.idle_flags(self.start.batch_ranks))
        for key in OWN_KEYS.keys() & read_settings(config.deepspeed_config).keys():
            say("no effect", f"{key} in --deepspeed_config: that is set by {OWN_KEYS[key]}")
        if self.start.step:
            say("resume", f"from step {self.start.step}, with the global batch that the run began with")


def say_idle(config: StepConfig, reasons: dict[str, str]) -> None:
    """Names those of the flags that were given."""
    for flag in filter(config.is_set, reasons):
        say("no effect", f"--{flag}: {reasons[flag]}")
