"""From a row, in any layout that Tercet knows, to an `Example`."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tercet.config.errors import UsageError

Message = dict[str, str]
"""A `role` and its `content`."""
Cell = str | list[Message] | None

COLUMNS = ("prompt", "chosen", "rejected", "messages", "system")
ROLES = ("system", "user", "assistant")
MAX_CHARACTERS = 2_000_000
SPEAKER = re.compile(r"(?<!\S)(Human|Assistant):")


@dataclass(frozen=True)
class Example:
    """A conversation up to the assistant's last turn, and what the assistant might say then."""

    prompt: Cell
    chosen: str | None = None
    rejected: str | None = None
    place: str = field(default="", compare=False, repr=False)
    row: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """As it was read, for reward functions."""

    @property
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
                if turn["role"] == "assistant":
                    return replace(self, prompt=self.prompt[:index] or None, chosen=turn["content"])
        return self


def speakers(prompt: str) -> list[re.Match[str]]:
    """The `Human:` and `Assistant:` that begin turns. Where the last begins a line, those within lines do not."""
    found = list(SPEAKER.finditer(prompt))
    line_starts = {match.end() for match in re.finditer(r"^[ \t]*", prompt, re.MULTILINE)}
    return [m for m in found if m.start() in line_starts] if found and found[-1].start() in line_starts else found


def to_turns(prompt: Cell) -> list[Message]:
    """Splits a plain prompt at its speakers. Without any, it is one user turn."""
    if not isinstance(prompt, str):
        return prompt or []
    marks = speakers(prompt)
    head = prompt[: marks[0].start()].strip() if marks else prompt
    # Prose that only mentions a speaker is not a transcript.
    if not marks or (head and prompt[marks[-1].start() :].strip() != "Assistant:"):
        return [{"role": "user", "content": prompt}]
    ends = [mark.start() for mark in marks[1:]] + [len(prompt)]
    turns = [
        {"role": "user" if mark[1] == "Human" else "assistant", "content": prompt[mark.end() : end].strip()}
        for mark, end in zip(marks, ends, strict=True)
    ]
    if head:
        turns.insert(0, {"role": "system" if turns[0]["role"] == "user" else "user", "content": head})
    elif turns[0]["role"] == "assistant":
        turns.insert(0, {"role": "user", "content": ""})
    return turns[:-1] if turns[-1] == {"role": "assistant", "content": ""} else turns


def column_roles(row: dict[str, Any]) -> dict[str, str]:
    """For each of `COLUMNS` that the row has, its key there."""
    keys = {str(key).strip().lower(): key for key in row}
    roles = {column: keys[column] for column in COLUMNS if column in keys}
    if "question" in keys and not roles.keys() & {"prompt", "messages"}:
        roles["prompt"] = keys["question"]
        if "chosen" not in roles and isinstance(row.get(keys.get("answer", "")), str | int | float):
            roles["chosen"] = keys["answer"]
    return roles


def read_row(row: Any, place: str) -> Example | None:
    """None for a blank row. `place` names the file and the row in messages."""
    if not isinstance(row, dict):
        raise UsageError(f'{place} is not an object. Write each row as {{"prompt": ..., "chosen": ...}}.')
    if all(value in (None, "") for value in row.values()) and list(row.values()) != [""]:
        return None
    cells = {column: _cell(row[key], column, f"{place}, `{key}`,") for column, key in column_roles(row).items()}
    prompt, chosen, rejected, messages, system = map(cells.get, COLUMNS)

    if turns := to_turns(messages or None):
        prompt, answer = (turns[:-1], turns[-1:]) if _ends_answered(turns) else (turns, None)
        chosen, rejected = chosen or answer, rejected or None
    elif isinstance(prompt, list) and _ends_answered(prompt) and chosen is None and rejected is None:
        prompt, chosen = prompt[:-1], prompt[-1:]
    (context, good), (other_context, bad) = (_last_turn(prompt, answer, place) for answer in (chosen, rejected))
    if good is not None and bad is not None and to_turns(context) != to_turns(other_context):
        bad = None  # the two conversations part before their last turns, so they are no pair
    if "system" in cells and context is not None:  # also where it is empty, so that a source has one format
        context = _under([{"role": "system", "content": system}] if isinstance(system, str) and system else [], context)
    return Example(context if context != [] else None, good, bad, place, row)


def _ends_answered(turns: list[Message]) -> bool:
    return turns[-1]["role"] == "assistant"


def _under(opening: list[Message], conversation: Cell) -> list[Message]:
    """The conversation, under the opening's system turn unless it has its own."""
    turns = to_turns(conversation)
    needs_one = opening and opening[0]["role"] == "system" and not (turns and turns[0]["role"] == "system")
    return opening[:1] + turns if needs_one else turns


def _last_turn(prompt: Cell, answer: Cell, place: str) -> tuple[Cell, str | None]:
    """An answer given as messages may bring earlier turns with it, or repeat the prompt."""
    if not isinstance(answer, list):
        return prompt, answer
    if not _ends_answered(answer):
        raise UsageError(f"{place} has an answer whose last turn is not the assistant's. End it with the answer.")
    given, brought = to_turns(prompt or None), answer[:-1]
    asked, repeated = ([t["content"].strip() for t in turns if t["role"] == "user"] for turns in (given, brought))
    if repeated and set(asked) <= set(repeated):
        return _under(given, brought), answer[-1]["content"]
    later = brought[1:] if brought and brought[0]["role"] == "system" else brought
    return _under(brought, to_turns(prompt) + later), answer[-1]["content"]


def _cell(value: Any, column: str, place: str) -> Cell:
    if value is None or value == []:
        return None
    if column in ("chosen", "rejected") and type(value) in (int, float):
        return str(value)
    if not isinstance(value, list) or column == "system":
        return checked_text(value, place)
    messages = [_message(message, place) for message in value]
    checked_text("".join(message["content"] for message in messages), place)
    return messages


def _message(message: Any, place: str) -> Message:
    if isinstance(message, dict) and (message.get("tool_calls") or message.get("weight") == 0):
        found = "tool calls" if message.get("tool_calls") else "a weight of 0"
        raise UsageError(f"{place} has a message with {found}, which Tercet cannot honour. Use plain text turns.")
    if not isinstance(message, dict) or not {"role", "content"} <= message.keys():
        raise UsageError(f"{place} has a message without `role` and `content`. Give each message both.")
    if (role := str(message["role"]).strip().lower()) not in ROLES:
        raise UsageError(f"{place} has a message with the role {role!r}. Use one of {', '.join(ROLES)}.")
    return {"role": role, "content": checked_text(message["content"], place)}


def checked_text(value: Any, place: str) -> str:
    if not isinstance(value, str):
        raise UsageError(f"{place} holds {repr(value)[:40]} where text belongs. Write it as a string, in quotes.")
    if len(value) > MAX_CHARACTERS:
        raise UsageError(f"{place} has {len(value):,} characters, over the limit of {MAX_CHARACTERS:,}. Cut it.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"{place} holds half of a character, {value[error.start]!r}. Remove it.") from error
    return value
