"""Plain text, for the pretraining loss."""

from collections.abc import Iterator

import numpy as np

from tercet.config.errors import UsageError
from tercet.data.layouts import checked_text
from tercet.data.order import shuffled_passes
from tercet.data.packing import Row, Tokens
from tercet.data.sources import read_splits
from tercet.data.template import Template


def read_texts(name: str) -> list[str]:
    """The `text` column, or the only one."""
    texts = []
    for place, row in read_splits(name, plain_text=True)["train"]:
        if isinstance(row, dict) and len(row) > 1 and "text" not in row:
            raise UsageError(f"{place} has the columns {', '.join(row)}. Name the one with the plain text `text`.")
        text = row.get("text", next(iter(row.values()), None)) if isinstance(row, dict) else row
        if text is not None and checked_text(text, place).strip():
            texts.append(text)
    if not texts:
        raise UsageError(f"{name} holds no text. Give rows with a `text` column, or a .txt file.")
    return texts


def blocks(texts: list[str], template: Template, length: int, seed: int) -> Iterator[Row]:
    """An endless stream of rows of `length` tokens. Texts are tokenised as they are needed."""
    tokens: list[int] = []
    for index in shuffled_passes(len(texts), seed):
        tokens += template.encode(template.whole_text(texts[index], ""))
        for start in range(0, len(tokens) - length + 1, length):
            yield (Tokens(np.array(tokens[start : start + length]), np.arange(length - 1)),)
        del tokens[: len(tokens) // length * length]
