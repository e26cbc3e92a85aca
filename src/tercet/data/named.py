"""The data sets that DeepSpeed-Chat knows by name, and whose columns no layout fits."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tercet.config.errors import UsageError

Adapter = Callable[[Any], dict[str, Any]]

LOCAL = "local/jsonfile"
HUB_NAMES = {"mkqa-Chinese": "apple/mkqa", "mkqa-Japanese": "apple/mkqa"}


def _spaced(prompt: str | None, chosen: str | None, rejected: str | None = None) -> dict[str, Any]:
    cells = {"prompt": prompt, "chosen": chosen, "rejected": rejected}
    return {name: None if text is None else f" {text}" for name, text in cells.items()}


def _wrapped(question: str | None, chosen: str | None, rejected: str | None = None) -> dict[str, Any]:
    return _spaced(None if question is None else f"Human: {question} Assistant:", chosen, rejected)


def _first(items: list[Any], key: str | None = None) -> Any:
    return None if not items else items[0][key] if key else items[0]


def _labelled_answers(row: Any) -> dict[str, Any]:
    answers = {side: row[side].partition("Assistant:")[2] for side in ("chosen", "rejected")}
    return {"prompt": row["prompt"] + "Assistant:", **answers}


def _webgpt(row: Any) -> dict[str, Any]:
    order = "01" if float(row["score_0"]) >= float(row["score_1"]) else "10"
    without_citations = (re.sub(r" ?[(\[].*?[)\]]", "", row[f"answer_{n}"]) for n in order)
    return _wrapped(row["question"]["full_text"], *without_citations)


def _vicuna(row: Any) -> dict[str, Any]:
    prompt = row["prompt"] and row["prompt"].replace("USER", "Human").replace("ASSISTANT", "Assistant")
    return _spaced(None, row["label"]) | {"prompt": prompt}


def _miracl(row: Any) -> dict[str, Any]:
    return _wrapped(row["query"], _first(row["positive_passages"], "text"), _first(row["negative_passages"], "text"))


ADAPTERS: dict[str, Adapter] = {
    LOCAL: lambda row: _spaced(row["prompt"], row.get("chosen"), row.get("rejected")),
    "Dahoas/synthetic-instruct-gptj-pairwise": lambda row: _wrapped(row["prompt"], row["chosen"], row["rejected"]),
    "yitingxie/rlhf-reward-datasets": _labelled_answers,
    "openai/webgpt_comparisons": _webgpt,
    "stanfordnlp/SHP": lambda row: _wrapped(
        row["history"], *(row[f"human_ref_{side}"] for side in ("AB" if int(row["labels"]) == 1 else "BA"))
    ),
    "pvduy/sharegpt_alpaca_oa_vicuna_format": _vicuna,
    "wangrui6/Zhihu-KOL": lambda row: _wrapped(row["INSTRUCTION"], row["RESPONSE"]),
    "Cohere/miracl-zh-queries-22-12": _miracl,
    "Cohere/miracl-ja-queries-22-12": _miracl,
    "Hello-SimpleAI/HC3-Chinese": lambda row: _wrapped(row["question"], _first(row["human_answers"])),
    "mkqa-Chinese": lambda row: _wrapped(row["queries"]["zh_cn"], _first(row["answers"]["zh_cn"], "text")),
    "mkqa-Japanese": lambda row: _wrapped(row["queries"]["ja"], _first(row["answers"]["ja"], "text")),
    "lmqg/qg_jaquad": lambda row: _wrapped(row["question"], row["sentence"]),
    "lmqg/qag_jaquad": lambda row: _wrapped(_first(row["questions"]), row["paragraph"]),
}


def known_name(name: str) -> str | None:
    """A folder counts too, if its path holds the name."""
    return None if Path(name).is_file() else next((known for known in ADAPTERS if known in name), None)


def adapted(known: str, row: Any, place: str) -> dict[str, Any]:
    try:
        return ADAPTERS[known](row) if row else row
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"{place} is not laid out as {known} is ({error!r}). Mend it, or move the data.") from error


def local_files() -> tuple[list[Path], list[Path]]:
    """DeepSpeed-Chat looks in its own folder, which is two above a step's."""
    folders = [root / "data" for root in (Path.cwd(), Path.cwd().parent.parent, Path(__file__).parents[3])]
    for folder in folders:
        if (folder / "train.json").is_file():
            return [folder / "train.json"], list(folder.glob("eval.json"))
    raise UsageError(f"{LOCAL} stands for data/train.json, which is not in {folders[0]} or {folders[1]}. Put it there.")
