"""How every step starts: resolve the flags, read the data, claim the output folder, start the models."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from tercet.config.base import Optimization, StepConfig
from tercet.config.errors import UsageError
from tercet.data.layouts import Example
from tercet.data.splits import Selection, select_rows
from tercet.data.template import Template
from tercet.data.tokens import Encoder
from tercet.models.loading import Checkpoint
from tercet.models.memory import choose_budget, choose_dtype
from tercet.models.packed import PackedModel
from tercet.models.probe import choose_path
from tercet.runtime import output, ranks
from tercet.runtime.engine import Engine, start_engine, zero_stage
from tercet.runtime.log import RunLog, say
from tercet.runtime.manifest import Manifest

Config = TypeVar("Config", bound=StepConfig)
Encoded = TypeVar("Encoded")

# Flags that a finished run's result does not depend on. Of the inputs, the contents count and not the names.
INCIDENTAL = re.compile(r"output_dir|_path$|micro_batch|tensorboard|checkpointing|zero_stage")


@dataclass(frozen=True)
class Run(Generic[Config]):
    config: Config
    """With the `auto` choices made."""
    template: Template
    selection: Selection
    manifest: Manifest

    @property
    def folder(self) -> Path:
        return Path(self.config.output_dir)

    @property
    def budget(self) -> int:
        assert self.config.max_tokens_per_micro_batch
        return self.config.max_tokens_per_micro_batch

    def is_finished(self) -> bool:
        if finished := bool(ranks.smallest(output.is_finished(self.config, self.manifest.fingerprint))):
            say("finished", f"{self.folder} already holds this run. --overwrite_output_dir runs it again.")
        return finished

    def encode(
        self, encode: Callable[[Encoder, Example], Encoded], limit: int | None, flag: str
    ) -> tuple[list[Encoded], list[Encoded]]:
        """The training rows and the held-out rows. Says what the limit, which `flag` sets, has cost."""
        assert limit
        for topic, note in self.selection.notes:
            say(topic, note)
        sides = []
        for name, examples in (("training", self.selection.train), ("held-out", self.selection.held_out)):
            encoder = Encoder(self.template, limit)
            sides.append(encoder.encode_all(encode, examples))
            losses = "".join(f"; {count:,} {reason}" for reason, count in encoder.counts.items() if count)
            if not sides[0]:
                raise UsageError(
                    f"No training row is left at {flag} {limit}{losses}. Raise the limit, or mend the rows."
                )
            say("rows", f"{len(sides[-1]):,} {name}, of up to {limit:,} tokens{losses}")
        if not sides[1]:
            flags = [name for name in asdict(self.config) if name.startswith("eval_")]
            say_idle(self.config, dict.fromkeys(flags, "there are no held-out rows, so the run does not evaluate"))
        return sides[0], sides[1]

    @contextmanager
    def started(self, steps: int) -> Iterator[RunLog]:
        """Holds the output folder, and opens the log. Weights are loaded after this."""
        config = self.config
        place = f"{ranks.count()} x {ranks.device().type}"
        say("compute", f"{place}, {config.dtype}, micro-batches of up to {self.budget:,} tokens")
        say_idle(config, config.idle_flags(ranks.count()))
        with ExitStack() as stack:
            if ranks.is_main():
                stack.enter_context(output.claim(config, self.manifest.fingerprint))
            torch.manual_seed(config.seed)
            yield stack.enter_context(RunLog(self.folder, steps, config.enable_tensorboard))
        say("saved", str(self.folder))

    def train(
        self, name: str, model: PackedModel, optimization: Optimization, updates: int, kind: type[Engine]
    ) -> Engine:
        if (self.config.num_warmup_steps or 0) >= updates and self.config.lr_scheduler_type != "constant":
            say("warning", f"the {name}'s {updates} updates end before --num_warmup_steps reaches the learning rate")
        if optimization.gradient_checkpointing:
            model.enable_checkpointing()
        engine = start_engine(kind, model, self.config, optimization, updates)
        engine.train()  # dropout is off in the config, and `eval` would turn gradient checkpointing off
        stage = zero_stage(self.config, optimization)
        _probe(name, model, f"ZeRO stage {stage}, learning rate {optimization.learning_rate:g}")
        return engine


def say_idle(config: StepConfig, reasons: dict[str, str]) -> None:
    """Names those of the flags that were given."""
    for flag in filter(config.is_set, reasons):
        say("no effect", f"--{flag}: {reasons[flag]}")


def freeze(name: str, model: PackedModel) -> None:
    _probe(name, model.requires_grad_(False).eval(), "frozen")


def _probe(name: str, model: PackedModel, role: str) -> None:
    reason = choose_path(model)
    path = f"stock padded attention, since {reason}" if reason else "packed"
    say(name, f"{model.model.name_or_path}: {model.model.num_parameters() / 1e6:,.1f}M parameters, {role}, {path}")


def prepare(config: Config, trained: list[Checkpoint], frozen: Checkpoint | None = None) -> Run[Config]:
    """The first of the trained models is the one that reads the data."""
    earlier = [checkpoint.manifest for checkpoint in (*trained, frozen) if checkpoint and checkpoint.manifest]
    shares = list(dict.fromkeys(share for manifest in earlier for share in manifest.shares))
    selection = select_rows(config, shares)
    ranks.start()
    template = template_of(trained[0], config, selection.train)
    selection.notes.extend(_format_notes(config, template, selection.train))
    config = _resolved(config, trained, template)
    settings = {key: value for key, value in asdict(config).items() if not INCIDENTAL.search(key)}
    inputs = (
        settings,
        ranks.count(),
        selection.digests,
        [_identity(Path(p)) for p in config.model_paths + config.other_inputs],
    )
    manifest = Manifest(
        step=config.name,
        fingerprint=hashlib.sha256(json.dumps(inputs).encode()).hexdigest(),
        data_split=config.data_split,
        shares=shares + selection.shares,
        **template_fields(template),
    )
    return Run(config, template, selection, manifest)


def template_of(checkpoint: Checkpoint, config: StepConfig, examples: list[Example]) -> Template:
    """A flag decides; else what the step that made the model recorded; else the tokenizer and the rows."""
    earlier = checkpoint.manifest
    prompt_format: str = config.prompt_format
    if prompt_format == "auto":
        is_chat = checkpoint.tokenizer.chat_template or not any(isinstance(row.prompt, str) for row in examples)
        prompt_format = earlier.prompt_format if earlier else "chat" if is_chat else "raw"
    system_prompt, variables = config.system_prompt, config.template_variables()
    if earlier:
        system_prompt = earlier.system_prompt if system_prompt is None else system_prompt
        variables = earlier.chat_template_kwargs if variables is None else variables
    return Template(checkpoint.tokenizer, prompt_format, system_prompt, variables or {})


def template_fields(template: Template) -> dict[str, Any]:
    """What a manifest records of a template."""
    return {
        "prompt_format": template.prompt_format,
        "system_prompt": template.system_prompt,
        "chat_template_kwargs": template.variables,
    }


def _format_notes(config: StepConfig, template: Template, examples: list[Example]) -> Iterator[tuple[str, str]]:
    raw = sum(template.prompt_format == "raw" and isinstance(row.prompt, str) for row in examples)
    yield "format", "raw: prompts and answers are joined as written" if raw else "chat: through the chat template"
    if raw == len(examples):
        for flag in filter(config.is_set, ("system_prompt", "chat_template_kwargs")):
            yield "no effect", f"--{flag}: raw rows use no template (--prompt_format chat makes them turns)"
        return
    if config.prompt_format == "raw" and not raw:
        yield "no effect", "--prompt_format raw: rows of messages always go through the chat template"
    if config.system_prompt and all(row.turns[0]["role"] == "system" for row in examples if row.turns):
        yield "no effect", "--system_prompt: every row has a system turn of its own"
    for name in config.template_variables() or ():
        if name not in template.tokenizer.get_chat_template():
            yield "no effect", f"--chat_template_kwargs: the template has no variable {name}"


def _resolved(config: Config, trained: list[Checkpoint], template: Template) -> Config:
    dtype = choose_dtype() if config.dtype == "auto" else config.dtype
    choices: dict[str, Any] = {
        "dtype": dtype,
        "max_tokens_per_micro_batch": config.max_tokens_per_micro_batch or choose_budget(trained, dtype),
        "prompt_format": template.prompt_format,
    }
    return replace(config, **choices)


def _identity(path: Path) -> Any:
    """Changes when a file does, or the weights in a folder."""
    if not path.exists():
        return str(path)  # a hub name
    files = [path] if path.is_file() else sorted([*path.glob("*.safetensors"), *path.glob("*.bin")])
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
