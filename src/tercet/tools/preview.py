"""What each step would make of a source: rows kept and lost, lengths, and one row as the model sees it."""

import itertools
import textwrap
from typing import Any

import numpy as np
import tokenizers
import transformers

from tercet.config import rlhf, supervised
from tercet.config.data import DataConfig
from tercet.data.cache import Cache
from tercet.data.encoded import encode_examples
from tercet.data.sources import Source
from tercet.data.template import Template
from tercet.data.tokens import Encoder, Question
from tercet.models.loading import Checkpoint, open_checkpoint
from tercet.runtime.log import say
from tercet.runtime.text import losses, printable
from tercet.stages.common.formats import format_notes, template_of

# With no model, a byte stands for a token, and lengths are divided by this.
BYTES_PER_TOKEN = 4
SHOWN_CHARACTERS = 1500
ENCODINGS: dict[int, Any] = {1: Encoder.demonstration, 2: Encoder.pair, 3: Encoder.question}


def preview(source: Source, config: DataConfig) -> None:
    path, unit = config.model_name_or_path or config.tokenizer_name_or_path, 1
    if path:
        checkpoint = open_checkpoint(path, config.tokenizer_name_or_path)
    else:
        checkpoint, unit = Checkpoint("", transformers.PreTrainedConfig(), _byte_tokenizer(), None), BYTES_PER_TOKEN
    names = "prompt_format", "system_prompt", "chat_template_kwargs", "max_seq_len"
    flags: dict[str, Any] = {name: getattr(config, name) for name in names}
    first = supervised.SftConfig(data_path=(source.name,), model_name_or_path="", **flags).fitted_to(checkpoint.context)
    third = rlhf.RlhfConfig(
        data_path=first.data_path,
        actor_model_name_or_path="",
        reward_fn=("",),
        max_prompt_seq_len=config.max_prompt_seq_len,
    ).fitted_to(checkpoint.context)
    template = template_of(checkpoint, first, source.train)

    test = f", and {len(source.test):,} in its held-out split" * bool(source.test)
    say("data", f"{config.data_path}: {len(source.train):,} rows{test}")
    say("layout", source.describe())
    say("model", path or f"none, so {unit} bytes count as a token (give --model_name_or_path for exact lengths)")
    for topic, note in format_notes(first, template, checkpoint, source.train):
        say(topic, note)
    samples = []
    for step, encode in ENCODINGS.items():
        if reason := source.unsuited(step):
            say(f"step {step}", f"cannot use it: it {reason}")
            continue
        limit = (third.max_prompt_seq_len if step == 3 else first.max_seq_len) or 0
        encoded = encode_examples(source.train, encode, template, unit * limit, Cache(config.data_output_path))
        say(f"step {step}", f"{len(encoded.rows):,} rows kept{losses(encoded.counts)}")
        if len(encoded.lengths):
            sizes = np.ceil(np.percentile(encoded.lengths, [50, 90, 99, 100]) / unit)
            spread = "median {:,.0f}, 90% {:,.0f}, 99% {:,.0f}, longest {:,.0f}".format(*sizes)
            say("", f"tokens: {spread}; {(encoded.lengths > unit * limit).mean():.1%} over the limit of {limit:,}")
        samples += [(step, row) for row in encoded.rows[:1]]
    if samples:
        step, row = samples[0]
        print(f"\nThe first row of step {step}" + ", with the trained tokens in ⟦ ⟧" * (step == 1) + ":\n")
        print(textwrap.indent(printable(_marked(row, template), "\n"), "  "))


def _marked(row: Any, template: Template) -> str:
    if isinstance(row, Question):
        return _shortened(template.decode(row.tokens.tolist()))
    ids, text, start = row[0].ids.tolist(), "", 0
    for is_trained, run in itertools.groupby(np.isin(np.arange(len(ids)), row[0].reads + 1)):
        end = start + len(list(run))
        part = _shortened(template.decode(ids[:end]).removeprefix(template.decode(ids[:start])))
        text, start = text + (f"⟦{part}⟧" if is_trained else part), end
    return text


def _shortened(text: str) -> str:
    half = SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} … {text[-half:]}"


def _byte_tokenizer() -> Any:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.ByteLevelBPETokenizer({letter: n for n, letter in enumerate(alphabet)}, [])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(core.to_str()), eos_token="<eos>"
    )
