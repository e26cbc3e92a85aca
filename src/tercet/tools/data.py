"""`tercet data`: shows how a source is read."""

import itertools
import json
import re
from typing import Any

from tercet.config.data import DataConfig
from tercet.config.errors import UsageError
from tercet.data.cache import Cache
from tercet.data.sources import check_columns, read_source

# What JSON leaves as it is, but a terminal obeys or a reader takes for the end of a line.
UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029]")


def run(config: DataConfig) -> None:
    source = read_source(config.data_path, config.data_columns, Cache(config.data_output_path))
    check_columns(config.data_columns, [source])
    if not source.train.column("prompt").any():
        raise UsageError(f"{config.data_path} {source.unsuited(3)}.")
    if not config.jsonl:
        from tercet.tools.preview import preview  # loads torch, which takes seconds

        return preview(source, config)
    for example in itertools.chain(source.train, source.test):
        prompt: Any = example.prompt
        if isinstance(prompt, list):
            prompt = [{"role": turn["role"], "content": turn["content"]} for turn in prompt]
        line = json.dumps(
            {"prompt": prompt, "chosen": example.chosen, "rejected": example.rejected}, ensure_ascii=False
        )
        print(UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", line))
