"""From a row, in any layout that Tercet knows, to an `Example`.

A layout is a function in `LAYOUTS`. Its parameters name the columns that it reads, and a row must have those without
a default. It returns the prompt, the chosen answer and the rejected one, or None to pass the row on.
"""

import inspect
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from tercet.config.errors import UsageError
from tercet.data.messages import (
    Cell,
    Message,
    is_answer,
    read_cell,
    read_json,
    read_text,
    read_tools,
    speakers,
    to_turns,
    unquoted,
)

Cells = tuple[Any, Any, Any] | None

# The first of these that a row has stands for the column.
SYNONYMS = {
    "prompt": "prompt question query problem q",
    "chosen": "chosen chosen_response response_chosen completion response output solution answer a",
    "rejected": "rejected rejected_response response_rejected",
    "messages": "messages conversations conversation dialog dialogue",
    "system": "system system_prompt",
    "tools": "tools functions",
    "input": "input context choices options",
    "label": "label kto_tag",
}
# These may hold a ground truth for a reward function, and are an answer only if they hold text or a number.
MAYBE_TRUTHS = ("solution", "answer", "a")


@dataclass(frozen=True)
class Example:
    """A conversation up to the assistant's last turn, and what the assistant might say then."""

    prompt: Cell
    chosen: str | None = None
    rejected: str | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)
    is_text: bool = False
    """Plain text, as the prompt. Step 1 learns all of it."""
    place: str = field(default="", compare=False, repr=False)
    row: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """As it was read, for reward functions."""

    @cached_property
    def turns(self) -> list[Message]:
        return to_turns(self.prompt)

    @property
    def questions(self) -> list[str]:
        return [turn["content"] for turn in self.turns if turn["role"] == "user"]

    @property
    def last_question(self) -> str:
        return "".join(self.questions[-1:])

    def up_to_last_answer(self) -> Self:
        """Messages that end with the user's, such as a thank-you, still show how to answer."""
        if self.chosen is None and isinstance(self.prompt, list):
            for index, turn in reversed(list(enumerate(self.prompt))):
                if is_answer(turn):
                    return replace(self, prompt=self.prompt[:index] or None, chosen=turn["content"])
        return self


def openai_preference(input: Any, preferred_output: Any, non_preferred_output: Any) -> Cells:
    return (input.get("messages") if isinstance(input, dict) else input), preferred_output, non_preferred_output


def conversation(messages: Any, chosen: Any = None, rejected: Any = None) -> Cells:
    if isinstance(messages, list) and messages and chosen is None and rejected is None:
        return messages, None, None
    if isinstance(chosen, list) and isinstance(rejected, list) and len(chosen) > 1:  # they bring their own prompt
        return None
    is_json = isinstance(messages, str) and messages.lstrip().startswith("[")
    if not (turns := to_turns(read_cell(read_json(messages, "messages") if is_json else messages or None, "messages"))):
        return None
    prompt, answer = (turns[:-1], turns[-1:]) if is_answer(turns[-1]) else (turns, None)
    # Beside whole messages, a lone answer column is likely a short ground truth.
    return (prompt, chosen or answer, rejected) if rejected else (prompt, answer or chosen, None)


def prompted(prompt: Any, chosen: Any = None, rejected: Any = None, input: Any = None, history: Any = None) -> Cells:
    if prompt is None:
        return None
    more = "\n".join(
        read_text(part, "input") for part in (input if isinstance(input, list) else [input]) if part is not None
    )
    if more.strip() and more != prompt:
        if isinstance(prompt := read_cell(prompt, "prompt"), list):
            raise UsageError("has both messages and an input or a context. Put that text into a message")
        prompt = f"{prompt}\n\n{more}" if prompt else more
    if isinstance(prompt, str) and prompt.endswith("Assistant:"):  # the answers may be whole transcripts
        chosen, rejected = (text.removeprefix(prompt) if isinstance(text, str) else text for text in (chosen, rejected))
    if not (history := read_json(history, "history")):
        return prompt, chosen, rejected
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        roles = "user", "assistant"
        history = [{"role": role, "content": pair[side]} for pair in history for side, role in enumerate(roles)]
    return to_turns(read_cell(history, "history")) + to_turns(read_cell(prompt, "prompt")), chosen, rejected


def alpaca(instruction: Any, chosen: Any = None, rejected: Any = None, input: Any = None, history: Any = None) -> Cells:
    cells = prompted(instruction, chosen, rejected, input, history)
    return cells and (to_turns(read_cell(cells[0], "instruction")), chosen, rejected)


def input_and_output(input: Any, chosen: Any = None, rejected: Any = None) -> Cells:
    return prompted(input, chosen, rejected)


def text_and_answer(text: Any, chosen: Any, rejected: Any = None) -> Cells:
    return prompted(text, chosen, rejected)


def whole_conversations(chosen: Any, rejected: Any = None) -> Cells:
    return (None, chosen, rejected) if isinstance(chosen, list) and not _is_ranking(chosen) else None


def transcripts(chosen: Any, rejected: Any = None) -> Cells:
    """The prompt ends at the last `Assistant:` that the two share, since an answer may hold those words too."""
    texts = [chosen, rejected] if rejected else [chosen]
    if not all(isinstance(text, str) for text in texts):
        return None
    ends = [mark.end() for mark in speakers(os.path.commonprefix(texts)) if mark[1] == "Assistant"]  # noqa: RUF071
    return (chosen[: ends[-1]], chosen[ends[-1] :], rejected[ends[-1] :] if rejected else None) if ends else None


def bare_pair(chosen: Any, rejected: Any, **others: Any) -> Cells:
    """Not where another column holds more than a word: that is likely the prompt, under a name we do not know."""
    is_bare = all(
        re.fullmatch("[!-~]*", str(value)) and not isinstance(value, list | dict) for value in others.values()
    )
    return ("", chosen, rejected) if is_bare else None


def plain_text(text: Any) -> Cells:
    return text, None, None


LAYOUTS: dict[str, Callable[..., Cells]] = {
    "OpenAI preferences": openai_preference,
    "messages": conversation,
    "prompts": prompted,
    "Alpaca": alpaca,
    "inputs": input_and_output,
    "texts with answers": text_and_answer,
    "whole conversations": whole_conversations,
    "transcripts": transcripts,
    "pairs without a prompt": bare_pair,
    "plain text": plain_text,
}
PARAMETERS = {name: inspect.signature(layout).parameters for name, layout in LAYOUTS.items()}
NEEDS = {
    name: {p.name for p in each.values() if p.default is p.empty} - {"others"} for name, each in PARAMETERS.items()
}
COLUMNS = sorted({*SYNONYMS, "ground_truth"}.union(*PARAMETERS.values()) - {"others"})


class Reading(NamedTuple):
    example: Example
    layout: str
    """Empty if none fits, and the example is then empty too."""
    keys: list[str]
    """The row's columns that went into the example."""


def recognise(row: Any, place: str, renamed: Mapping[str, str]) -> Reading | None:
    """None for a blank row. `place` names the file and the row, and `renamed` has the user's name for a column."""
    if not isinstance(row, dict):
        raise UsageError(f'{place} is not an object. Write each row as {{"prompt": ..., "chosen": ...}}.')
    values = {key: None if isinstance(value, float) and math.isnan(value) else value for key, value in row.items()}
    is_blank = all(value is None or (isinstance(value, str) and not value.strip()) for value in values.values())
    if is_blank and row != {"prompt": ""}:
        return None
    keys, given = _keys(values, renamed)
    columns = {name: unquoted(values[key]) for name, key in keys.items()}
    about: dict[str, Any] = {"place": place, "row": row | {name: columns[name] for name in given}}
    try:
        for name, layout in LAYOUTS.items():
            read = columns.keys() & {*PARAMETERS[name], "system", "tools", "ground_truth"}
            read |= {"label"} if _verdict(columns) is not None else set()
            if NEEDS[name] <= read and given <= read:
                takes = columns if "others" in PARAMETERS[name] else read & PARAMETERS[name].keys()
                if cells := layout(**{column: columns[column] for column in takes}):
                    example = Example(**_parts(*cells, columns), is_text=layout is plain_text, **about)
                    name += ", of whose ranked answers the best and the worst are read" * _is_ranking(cells[1])
                    return Reading(example, name, [keys[c] for c in read - {"ground_truth"}])
    except UsageError as error:
        raise UsageError(f"{place} {error}.") from error
    return Reading(Example(None, **about), "", [])


def column_name(key: str) -> str:
    return key.strip().lower().replace(" ", "_")


def _keys(row: dict[str, Any], renamed: Mapping[str, str]) -> tuple[dict[str, str], set[str]]:
    """The row's key for each column, and which of those the user has given."""
    keys = {column_name(key): key for key in row}
    given = {name: keys[theirs] for name, theirs in renamed.items() if theirs in keys}
    keys = {name: key for name, key in keys.items() if key not in given.values()}
    if {"instruction", "input", "output"} <= keys.keys():  # a prompt beside Alpaca's columns is made from them
        keys.pop("prompt", None)
    for column, synonyms in SYNONYMS.items():
        found = [name for name in synonyms.split() if name in keys and (name != "a" or "b" not in keys)]
        found = [name for name in found if name not in MAYBE_TRUTHS or type(row[keys[name]]) in (str, int, float)]
        if found:
            keys[column] = keys.pop(next((name for name in found if row[keys[name]] is not None), found[0]))
    return keys | given, set(given)


def _verdict(columns: dict[str, Any]) -> bool | None:
    """Of a `label` that says whether the answer is good. A number is more often a class."""
    return {"true": True, "false": False}.get(str(columns.get("label")).lower())


def _is_ranking(answer: Any) -> bool:
    is_texts = isinstance(answer, list) and bool(answer) and all(isinstance(each, str) for each in answer)
    return is_texts and not answer[0].startswith('{"role"')


def _parts(prompt: Any, chosen: Any, rejected: Any, columns: dict[str, Any]) -> dict[str, Any]:
    if _is_ranking(chosen):
        chosen, rejected = chosen[0], chosen[-1] if chosen[1:] else rejected
    prompt, chosen, rejected = map(read_cell, (prompt, chosen, rejected), ("prompt", "chosen", "rejected"))
    if isinstance(prompt, list) and is_answer(prompt[-1]) and chosen is None and rejected is None:
        prompt, chosen = prompt[:-1], prompt[-1:]
    (context, good), (other_context, bad) = (_last_turn(prompt, answer) for answer in (chosen, rejected))
    if good is not None and bad is not None and to_turns(context) != to_turns(other_context):
        bad = None  # the two conversations part before their last turns, so they are no pair
    if _verdict(columns) is False and bad is None:
        good, bad = None, good
    request = columns.get("input")
    tools = read_tools(columns.get("tools") or (request.get("tools") if isinstance(request, dict) else None))
    if context is not None and (tools or "system" in columns):  # also if empty, so that a source has one format
        system = read_text(columns.get("system") or "", "system")
        context = _under([{"role": "system", "content": system}] if system else [], context)
    return {"prompt": context if context != [] else None, "chosen": good, "rejected": bad, "tools": tools}


def _under(opening: list[Message], conversation: Cell) -> list[Message]:
    """The conversation, under the opening's system turn unless it has its own."""
    turns = to_turns(conversation)
    needs_one = opening and opening[0]["role"] == "system" and not (turns and turns[0]["role"] == "system")
    return opening[:1] + turns if needs_one else turns


def _last_turn(prompt: Cell, answer: Cell) -> tuple[Cell, str | None]:
    """An answer given as messages may bring earlier turns with it, or repeat the prompt."""
    if not isinstance(answer, list):
        return prompt, answer
    if answer[-1]["role"] != "assistant":
        raise UsageError("has an answer whose last turn is not the assistant's. End it with the answer")
    given, brought = to_turns(prompt or None), answer[:-1]
    text = answer[-1]["content"] if is_answer(answer[-1]) else None
    asked, repeated = (
        [re.sub(r"\W", "", t["content"]).lower() for t in turns if t["role"] == "user"] for turns in (given, brought)
    )
    is_flattened = isinstance(prompt, str) and len(repeated) > 1 and all(each in "".join(asked) for each in repeated)
    if repeated and (set(asked) <= set(repeated) or is_flattened):
        return _under(given, brought), text
    later = brought[1:] if brought and brought[0]["role"] == "system" else brought
    return _under(brought, to_turns(prompt) + later), text
