"""A source's rows as one step's tokens, which are made once and kept in the cache."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa
import transformers
import xxhash

from tercet.data.cache import Cache, Lazy
from tercet.data.layouts import Example
from tercet.data.packing import Tokens
from tercet.data.sources import Examples
from tercet.data.template import Template
from tercet.data.tokens import Encoder, Question

Item = TypeVar("Item")

SEQUENCES = pa.large_list(pa.large_list(pa.int32()))
SCHEMA = pa.schema({"uncut": pa.int64(), "ids": SEQUENCES, "reads": SEQUENCES})
"""A row that was dropped has no ids."""


@dataclass(frozen=True)
class Encoded(Generic[Item]):
    rows: Lazy[Item]
    counts: Counter[str]
    """Rows that were dropped or cut, by reason."""
    lengths: np.ndarray
    """Of the rows before they were cut, and of those that were dropped for their length."""


def encode_examples(
    examples: Examples, encode: Callable[[Encoder, Example], Item], template: Template, limit: int, cache: Cache
) -> Encoded[Item]:
    def work(indices: list[int]) -> tuple[list[dict[str, Any]], Counter[str]]:
        encoder, rows = Encoder(template, limit), []
        for index in indices:
            encoder.uncut, row = 0, dict[str, Any]()
            item: Any
            for item in encoder.encode_all(encode, [examples.get(index)]):
                row["ids"] = [item.tokens] if isinstance(item, Question) else [sequence.ids for sequence in item]
                row["reads"] = [] if isinstance(item, Question) else [each.reads.astype(np.int32) for each in item]
            rows.append(row | {"uncut": encoder.uncut})
        return rows, encoder.counts

    def get(number: int) -> Any:
        ids, reads = ([np.array(each.values) for each in column[number]] for column in stored)
        if reads:
            return tuple(map(Tokens, ids, reads))
        return Question(Encoder(template, limit).asked(examples.get(int(examples.indices[number]))), ids[0])

    key = [examples.key, xxhash.xxh3_128_hexdigest(examples.indices.tobytes()), encode.__name__, limit, _key(template)]
    mean_size = examples.table.nbytes // max(1, len(examples.table))
    table, counts = cache.table(key, SCHEMA, work, map(int, examples.indices), lambda _: mean_size)
    stored, lengths = (table["ids"], table["reads"]), table["uncut"].to_numpy()
    return Encoded(Lazy(get, np.flatnonzero(table["ids"].is_valid())), +counts, lengths[lengths > 0])


def mixed(parts: Sequence[Lazy[Item]], weights: Sequence[float]) -> list[Lazy[Item]]:
    """As many rows in all as before, in these proportions. A part is repeated, or thinned out at random."""
    total = sum(map(len, parts))
    counts = [
        max(1, round(total * weight / sum(weights))) * bool(part) for part, weight in zip(parts, weights, strict=True)
    ]
    orders = (np.random.default_rng(0).permutation(len(part)) for part in parts)
    return [part[np.resize(order, count)] for part, order, count in zip(parts, orders, counts, strict=True)]


def _key(template: Template) -> list[Any]:
    tokenizer = template.tokenizer
    settings = [template.bos, template.prompt_format, template.system_prompt, template.variables]
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
    special = tokenizer.special_tokens_map, tokenizer.split_special_tokens
    return [*settings, rules, special, tokenizer.chat_template, type(tokenizer), transformers.__version__]
