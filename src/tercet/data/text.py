"""Plain text, for the pretraining loss."""

from collections.abc import Iterator, Sequence

import numpy as np

from tercet.config.errors import UsageError
from tercet.data.cache import Cache, Lazy
from tercet.data.order import shuffled_passes
from tercet.data.packing import Row, Tokens
from tercet.data.sources import read_source
from tercet.data.template import Template


def read_texts(name: str, cache: Cache | None = None) -> Sequence[str]:
    """The `text` column, or the only one."""
    source = read_source(name, ["text=text"], cache, paragraphs=True)
    if len(columns := source.named("have")) == 1 and "plain text" not in source.named("layout"):
        source = read_source(name, [f"text={columns[0]}"], cache)
    if "plain text" not in source.named("layout"):
        raise UsageError(f"{name} has the columns {', '.join(columns)}. Name the one with the plain text `text`.")
    return Lazy(lambda index: str(source.train.get(index).prompt), np.flatnonzero(source.train.column("prompt")))


def blocks(texts: Sequence[str], template: Template, length: int, seed: int) -> Iterator[Row]:
    """An endless stream of rows of `length` tokens. Texts are tokenised as they are needed."""
    tokens: list[int] = []
    for index in shuffled_passes(len(texts), seed):
        tokens += template.encode(template.whole_text(texts[index], ""))
        for start in range(0, len(tokens) - length + 1, length):
            yield (Tokens(np.array(tokens[start : start + length]), np.arange(length - 1)),)
        del tokens[: len(tokens) // length * length]
