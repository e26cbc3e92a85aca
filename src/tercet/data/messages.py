"""Turns of a conversation, from the many ways in which they are written."""

import ast
import itertools
import json
import re
from contextlib import suppress
from typing import Any

from tercet.config.errors import UsageError

Message = dict[str, Any]
"""A `role` and its `content`, a string. A `weight` of 0 marks an assistant's turn that is not to be learnt."""
Cell = str | list[Message] | None

MAX_CHARACTERS = 2_000_000
SPEAKER = re.compile(r"(?<!\S)(Human|Assistant):")
QUOTED = re.compile(r"""\[?\s*\{\s*["'](role|from|content|value|messages)["']""")
SPELLINGS = {
    "system": "system developer",
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt bard bing bot chatbot model ai function_call tool_call",
    "tool": "tool function observation ipython function_response tool_response",
}
ROLES = {name: role for role, names in SPELLINGS.items() for name in names.split()}


class Calls(str):
    """An assistant's turn that calls tools. As a string, it is the words and then a line of JSON for each call."""

    words: str
    calls: list[dict[str, Any]]


def speakers(prompt: str) -> list[re.Match[str]]:
    """The `Human:` and `Assistant:` that begin turns. Where the last begins a line, those within lines do not."""
    if not (found := list(SPEAKER.finditer(prompt))):
        return []
    line_starts = {match.end() for match in re.finditer(r"^[ \t]*", prompt, re.MULTILINE)}
    return [m for m in found if m.start() in line_starts] if found[-1].start() in line_starts else found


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


def is_answer(turn: Message) -> bool:
    return turn["role"] == "assistant" and "weight" not in turn


def unquoted(value: Any) -> Any:
    """Messages that were stored as text, which is all that a table can hold: JSON, or Python as pandas writes it."""
    if not isinstance(value, str) or not QUOTED.match(value):
        return value
    for parse in (json.loads, lambda text: ast.literal_eval(text.replace("}\n {", "}, {"))):
        with suppress(ValueError, SyntaxError, TypeError, LookupError, AttributeError, RecursionError):
            parsed = parse(value)
            first = parsed[0] if isinstance(parsed, list) else parsed.get("messages", [parsed])[0]
            if str(first.get("role") or first["from"]).lower() in ROLES and first.keys() & {"content", "value"}:
                return parsed
    return value


def read_cell(value: Any, name: str) -> Cell:
    """Text, one message or several. Like all in this file, it leaves it to the caller to name the row."""
    if value is None or value == []:
        return None
    if not isinstance(value, list | dict):
        return read_text(value, name)
    messages = [_message(message, name) for message in (value if isinstance(value, list) else [value])]
    read_text("".join(message["content"] for message in messages), name)
    return messages


def read_text(value: Any, name: str) -> str:
    if type(value) in (int, float):
        return str(value)
    if not isinstance(value, str):
        raise UsageError(f"has {repr(value)[:40]} in `{name}`, where text belongs. Write it as a string")
    if len(value) > MAX_CHARACTERS:
        raise UsageError(f"has {len(value):,} characters in `{name}`, over the limit of {MAX_CHARACTERS:,}. Cut it")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"has half of a character in `{name}`, {value[error.start]!r}. Remove it") from error
    return value


def read_json(value: Any, name: str) -> Any:
    """For what is often stored as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) and value.strip() else value or None
    except ValueError as error:
        raise UsageError(f"has text in `{name}` that is not valid JSON ({error}). Mend it") from error


def read_tools(value: Any) -> list[dict[str, Any]]:
    """In OpenAI's form, which chat templates expect."""
    if not value:
        return []
    tools = _without_nulls(_objects(value, "tools"))
    read_text(json.dumps(tools, ensure_ascii=False, default=str), "tools")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    value = read_json(value, name) or []
    objects = [read_json(each, name) for each in (value if isinstance(value, list) else [value])]
    if not all(isinstance(each, dict) for each in objects):
        raise UsageError(f"has something in `{name}` that is no JSON object. Write a list of objects")
    return objects


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object of a column the keys of all."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _message(message: Any, name: str) -> Message:
    if isinstance(message, str) and message.startswith("{"):  # how `datasets` stores objects of mixed shapes
        message = read_json(message, name)

    def first(*keys: str) -> Any:
        return next((message[key] for key in keys if message.get(key) is not None), None)

    if not isinstance(message, dict) or not (speaker := str(first("role", "from", "speaker") or "").strip().lower()):
        raise UsageError(
            f"has something in `{name}` that is no message. Give each message a `role` and its `content`, "
            "and save a data frame with orient='records'"
        )
    if speaker not in ROLES:
        raise UsageError(f"has a message with the role {speaker!r} in `{name}`. Use one of {', '.join(SPELLINGS)}")
    content, calls = first("content", "value", "text"), first("tool_calls", "function_call")
    if speaker.endswith("_call"):
        content, calls = None, content
    if content is None and not calls:
        raise UsageError(f"has a message without `content` in `{name}`. Give it some, or remove it")
    if ROLES[speaker] == "tool" and isinstance(content, dict):
        content = json.dumps(_without_nulls(content), ensure_ascii=False)
    if isinstance(content, list):
        content = "".join(_part(part, name) for part in content)
    text = "" if content is None else _part(content, name)
    if thoughts := first("reasoning_content", "thinking"):
        text = f"<think>\n{read_text(thoughts, name)}\n</think>\n\n{text}"
    turn: Message = {"role": ROLES[speaker], "content": _with_calls(text, calls) if calls else text}
    return turn | {"weight": 0} if message.get("weight") == 0 else turn


def _part(part: Any, name: str) -> str:
    if isinstance(part, dict) and part.get("text") is None:
        raise UsageError(f"has content of the type {part.get('type')!r} in `{name}`. Tercet trains on text alone")
    return read_text(part["text"] if isinstance(part, dict) else part, name)


def _with_calls(words: str, value: Any) -> Calls:
    calls = []
    for call in _without_nulls(_objects(value, "tool_calls")):
        function = call.get("function", call)
        if not isinstance(function, dict) or "name" not in function:
            raise UsageError("has a tool call without a name. Give each a `name` and its `arguments`")
        arguments = read_json(function.get("arguments", function.get("parameters")), "arguments")
        calls.append({"name": function["name"], "arguments": arguments or {}})
    text = Calls("\n".join([words] * bool(words) + [json.dumps(call, ensure_ascii=False) for call in calls]))
    read_text(text, "tool_calls")
    text.words, text.calls = words, calls
    return text


def tools_as_text(turns: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """For a template that knows no tools: they join the system turn as JSON, and their results become the user's."""
    turns = [turn | {"role": "user"} if turn["role"] == "tool" else turn for turn in turns]
    if not tools:
        return turns
    listing = "\n".join(["Tools:", *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)])
    if turns and turns[0]["role"] == "system":
        return [{"role": "system", "content": f"{turns[0]['content']}\n\n{listing}"}, *turns[1:]]
    return [{"role": "system", "content": listing}, *turns]


def alternating(turns: list[Message]) -> list[Message]:
    """With the user first, and with the turns that one speaker takes in a row joined."""
    start = sum(1 for _ in itertools.takewhile(lambda turn: turn["role"] in ("tools", "system"), turns))
    if [turn["role"] for turn in turns[start : start + 1]] == ["assistant"]:
        turns = [*turns[:start], {"role": "user", "content": ""}, *turns[start:]]
    runs = (list(run) for _, run in itertools.groupby(turns, lambda turn: turn["role"]))
    return [run[0] | {"content": "\n\n".join(turn["content"] for turn in run)} if run[1:] else run[0] for run in runs]
