"""Chooses how a model sees the rows."""

from collections.abc import Iterator, Sequence

from tercet.config.base import StepConfig
from tercet.data.layouts import Example
from tercet.data.order import evenly_spaced
from tercet.data.template import Template
from tercet.models.loading import Checkpoint

# Rows that are looked at.
SAMPLE = 2000


def template_of(checkpoint: Checkpoint, config: StepConfig, examples: Sequence[Example]) -> Template:
    """A flag decides; else what the step that made the model recorded; else the tokenizer and the rows."""
    earlier = checkpoint.manifest
    prompt_format: str = config.prompt_format
    if prompt_format == "auto":
        has_strings = any(isinstance(row.prompt, str) for row in evenly_spaced(examples, SAMPLE))
        is_chat = checkpoint.tokenizer.chat_template or not has_strings
        prompt_format = earlier.prompt_format if earlier else "chat" if is_chat else "raw"
    system_prompt, variables = config.system_prompt, config.template_variables()
    if earlier:
        system_prompt = earlier.system_prompt if system_prompt is None else system_prompt
        variables = earlier.chat_template_kwargs if variables is None else variables
    return Template(checkpoint.tokenizer, prompt_format, system_prompt, variables or {})


def format_notes(
    config: StepConfig, template: Template, checkpoint: Checkpoint, examples: Sequence[Example]
) -> Iterator[tuple[str, str]]:
    examples = evenly_spaced(examples, SAMPLE)
    raw = sum(template.prompt_format == "raw" and isinstance(row.prompt, str) for row in examples)
    yield "format", "raw: prompts and answers are joined as written" if raw else "chat: through the chat template"
    if (earlier := checkpoint.manifest) and earlier.prompt_format != template.prompt_format:
        yield "warning", f"{checkpoint.path} was trained with --prompt_format {earlier.prompt_format}"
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
