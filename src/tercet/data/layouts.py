"""From a row, in any layout that Tercet knows, to an `Example`."""

import re
from dataclasses import dataclass, field
from typing import Any

from tercet.config.errors import UsageError

Message = dict[str, str]
"""A `role` and its `content`."""

COLUMNS = ("prompt", "chosen", "rejected", "messages")
ROLES = ("system", "user", "assistant")
MAX_ROW_CHARACTERS = 2_000_000
SPEAKER = re.compile(r"(?:^|(?<=\s))(Human|Assistant):")


@dataclass(frozen=True)
class Example:
    """A conversation up to the assistant's last turn, and what the assistant might say then."""

    prompt: str | list[Message] | None
    chosen: str | None = None
    rejected: str | None = None
    place: str = field(default="", compare=False, repr=False)
    row: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """As it was read, for reward functions."""

    @property
    def turns(self) -> list[Message]:
        return to_turns(self.prompt) if isinstance(self.prompt, str) else self.prompt or []

    @property
    def questions(self) -> list[str]:
        return [turn["content"] for turn in self.turns if turn["role"] == "user"]

    @property
    def last_question(self) -> str:
        return "".join(self.questions[-1:])


def to_turns(prompt: str) -> list[Message]:
    """Splits a plain prompt at `Human:` and `Assistant:`. Without those words it is one user turn."""
    head, *parts = SPEAKER.split(prompt)
    speakers, texts = parts[::2], parts[1::2]
    # Prose that only mentions a speaker is not a transcript.
    if not speakers or (head.strip() and (speakers[-1], texts[-1].strip()) != ("Assistant", "")):
        return [{"role": "user", "content": prompt}]
    roles = ["user" if speaker == "Human" else "assistant" for speaker in speakers]
    turns = [{"role": role, "content": text.strip()} for role, text in zip(roles, texts, strict=True)]
    if head.strip():
        turns.insert(0, {"role": "system" if roles[0] == "user" else "user", "content": head.strip()})
    if turns[-1] == {"role": "assistant", "content": ""}:
        turns.pop()
    return turns or [{"role": "user", "content": ""}]


def read_row(row: Any, place: str) -> Example | None:
    """None for a blank row. `place` names the file and the row in messages."""
    if not isinstance(row, dict):
        raise UsageError(f'{place} is not an object. Write each row as {{"prompt": ..., "chosen": ...}}.')
    if all(value in (None, "") for value in row.values()) and list(row.values()) != [""]:
        return None
    named = {str(key).strip().lower(): value for key, value in row.items()}
    if "question" in named and not named.keys() & set(COLUMNS):
        answer = named.get("answer")
        named |= {"prompt": named["question"], "chosen": answer if isinstance(answer, str) else None}
    prompt, chosen, rejected, messages = (_cell(named.get(column), f"{place}, `{column}`,") for column in COLUMNS)
    if chosen is None and rejected is None and (messages or isinstance(prompt, list)):
        turns = _as_turns(messages or prompt)
        if turns[-1]["role"] != "assistant":
            return Example(turns, place=place, row=row)
        return Example(turns[:-1] or None, turns[-1]["content"], place=place, row=row)
    if prompt is None:
        prompt = messages
    (context, good), (other_context, bad) = (_last_turn(prompt, answer, place) for answer in (chosen, rejected))
    if good is not None and bad is not None and _as_turns(context) != _as_turns(other_context):
        bad = None  # the two conversations part before their last turns, so they are no pair
    return Example(context, good, bad, place, row)


def _as_turns(prompt: str | list[Message] | None) -> list[Message]:
    return Example(prompt).turns


def _last_turn(
    prompt: str | list[Message] | None, answer: str | list[Message] | None, place: str
) -> tuple[str | list[Message] | None, str | None]:
    """An answer given as messages may bring earlier turns with it, or repeat the whole prompt."""
    if not isinstance(answer, list):
        return prompt, answer
    if answer[-1]["role"] != "assistant":
        raise UsageError(
            f"{place} has an answer that ends with a {answer[-1]['role']} turn. End it with the assistant's."
        )
    earlier = _as_turns(prompt) if answer[0]["role"] == "assistant" else []
    return earlier + answer[:-1] or None, answer[-1]["content"]


def _cell(value: Any, place: str) -> str | list[Message] | None:
    if value is None or value == []:
        return None
    if not isinstance(value, list):
        return checked_text(value, place)
    messages = [_message(message, place) for message in value]
    checked_text("".join(message["content"] for message in messages), place)
    return messages


def _message(message: Any, place: str) -> Message:
    if not isinstance(message, dict) or not {"role", "content"} <= message.keys():
        raise UsageError(f"{place} has a message without `role` and `content`. Give each message both.")
    role = str(message["role"]).strip().lower()
    if role not in ROLES or message.get("tool_calls"):
        found = "tool calls" if role in ROLES else f"the role {role!r}"
        raise UsageError(f"{place} has a message with {found}. Use text turns of {', '.join(ROLES)}.")
    return {"role": role, "content": checked_text(message["content"], place)}


def checked_text(value: Any, place: str) -> str:
    if not isinstance(value, str):
        raise UsageError(f"{place} holds {repr(value)[:40]} where text belongs. Write it as a string, in quotes.")
    if len(value) > MAX_ROW_CHARACTERS:
        raise UsageError(f"{place} has {len(value):,} characters, over the limit of {MAX_ROW_CHARACTERS:,}. Cut it.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"{place} holds half of a character, {value[error.start]!r}. Remove it.") from error
    return value
