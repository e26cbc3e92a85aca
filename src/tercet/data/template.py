"""How a model sees a conversation: its text, where the assistant speaks in it, and what ends an answer."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jinja2

from tercet.config.errors import UsageError, first_line
from tercet.data.layouts import Example
from tercet.data.messages import Calls, Message, alternating, is_answer, read_cell, speakers, tools_as_text

Prompt = str | list[Message]
"""A string goes to the model as it is written, and messages go through the chat template.

Where the template is to render tools itself, the first message has the role `tools` and holds them.
"""

HUMAN_ASSISTANT = (
    "{% for message in messages %}"
    "{% if message.role == 'system' %}{{ message.content | trim }}"
    "{% elif message.role != 'assistant' %}{{ '\\n\\nHuman: ' + message.content | trim }}"
    "{% else %}{{ '\\n\\nAssistant: ' + message.content | trim + eos_token }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '\\n\\nAssistant:' }}{% endif %}"
)
# Stands in for the assistant's words, so that a template shows what it puts around them.
MARK = "TERCETMARKa51f"


@dataclass(frozen=True)
class Template:
    tokenizer: Any
    prompt_format: str
    system_prompt: str | None = None
    variables: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.tokenizer.chat_template:
            self.tokenizer.chat_template = ("{{ bos_token }}" if self.bos else "") + HUMAN_ASSISTANT

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    @cached_property
    def bos(self) -> str:
        """The start token, if the tokenizer is one that adds it."""
        adds = self.tokenizer.encode("a")[:1] == [self.tokenizer.bos_token_id]
        return self.tokenizer.bos_token if adds else ""

    @cached_property
    def _chat_ending(self) -> tuple[str, str]:
        """What the template puts after a last answer: up to and with its end-of-turn token, and the rest."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": MARK}]
        ending = self._render(turns, generation_prompt=False).rpartition(MARK)[2]
        added = self.tokenizer.added_tokens_decoder
        for token in self.encode(ending):
            if token in added and added[token].content.strip():
                before, stop, after = ending.partition(added[token].content)
                return before + stop, after
        return ending + self.tokenizer.eos_token, ""

    def closing(self, prompt: Prompt) -> str:
        """All that follows the last answer of a conversation."""
        return self.tokenizer.eos_token if isinstance(prompt, str) else "".join(self._chat_ending)

    @cached_property
    def stop_tokens(self) -> set[int]:
        return {self.tokenizer.eos_token_id, self.encode(self._chat_ending[0])[-1]}

    @cached_property
    def last_tokens(self) -> set[int]:
        """The tokens at which a score may be read."""
        return {self.tokenizer.eos_token_id, self.encode(self.closing([]))[-1]}

    def prompt(self, example: Example) -> Prompt:
        if isinstance(example.prompt, str) and self.prompt_format == "raw":
            return example.prompt
        turns = example.turns[:-1] if self._begun_answer(example) else example.turns
        if self.system_prompt and all(turn["role"] != "system" for turn in turns[:1]):
            turns = [{"role": "system", "content": self.system_prompt}, *turns]
        said = [example.chosen, example.rejected, *(turn["content"] for turn in turns)]
        if example.tools or any(isinstance(text, Calls) for text in said) or "tool" in (t["role"] for t in turns):
            own = [{"role": "tools", "content": example.tools}, *turns]
            return own if self._knows_tools and self._takes(own, example) else tools_as_text(turns, example.tools)
        return turns

    def answer(self, example: Example, answer: str) -> str:
        """A plain string that becomes a turn loses the space that joined it to `Assistant:`, but no indentation."""
        if not isinstance(example.prompt, str) or self.prompt_format == "raw":
            return answer
        if begun := self._begun_answer(example):
            return begun + answer
        return answer if answer.startswith("  ") else answer.removeprefix(" ")

    def _begun_answer(self, example: Example) -> str:
        """The words after a plain prompt's last `Assistant:`, which its answer continues."""
        if not isinstance(example.prompt, str) or example.turns[-1]["role"] != "assistant":
            return ""
        return example.prompt[speakers(example.prompt)[-1].end() :].lstrip()

    def prompt_text(self, prompt: Prompt) -> str:
        """What the model has seen when it starts to answer."""
        if isinstance(prompt, str):
            start = "" if prompt.startswith(self.bos) else self.bos
            # The first token of an answer is predicted from the token before it, so there has to be one.
            return start + prompt or self.tokenizer.bos_token or self.tokenizer.eos_token
        return self._render(prompt, generation_prompt=True)

    def whole_text(self, prompt: Prompt, answer: str) -> str:
        """The conversation with its last answer, closed."""
        if isinstance(prompt, str):
            return self.prompt_text(prompt) + answer + self.closing(prompt)
        text = self._render([*prompt, {"role": "assistant", "content": answer}], generation_prompt=False)
        return text if text.endswith(self.closing(prompt)) else text + self.tokenizer.eos_token

    def answer_text(self, prompt: Prompt, prompt_text: str, answer: str) -> str:
        """What the model is to write after `prompt_text`, up to and with the stop token."""
        if isinstance(prompt, str):
            return answer + self.closing(prompt)
        whole = self.whole_text(prompt, answer)
        if not whole.startswith(prompt_text):  # the template opens a new answer otherwise than it shows a past one
            opened = re.search(r"<think>\s*$", prompt_text)
            return (re.sub(r"^\s*<think>\s*", "", answer) if opened else answer) + self._chat_ending[0]
        return whole.removeprefix(prompt_text).removesuffix(self._chat_ending[1])

    def earlier_answers(self, prompt: Prompt, prompt_text: str) -> list[tuple[int, int]]:
        """The spans of `prompt_text` that the assistant wrote, each with its stop token.

        Templates trim or rewrite past answers, so this looks for the text around them, not for the answers.
        """
        if isinstance(prompt, str) or all(turn["role"] != "assistant" for turn in prompt):
            return []
        marked = [turn | {"content": MARK} if turn["role"] == "assistant" else turn for turn in prompt]
        opening, *frames = self.prompt_text(marked).split(MARK)
        answers = [turn for turn in prompt if turn["role"] == "assistant"]
        stop, spans, start = self._chat_ending[0], [], len(opening)
        for number, frame in enumerate(frames, 1):
            end = prompt_text.find(frame, start) if number < len(frames) else prompt_text.rfind(frame, start)
            if end < 0:
                raise UsageError("the chat template hides where the assistant's turns are. Use another template")
            if number > len(answers) or is_answer(answers[number - 1]):
                spans.append((start, end + (len(stop) if frame.startswith(stop) else 0)))
            start = end + len(frame)
        return spans

    @cached_property
    def _knows_system(self) -> bool:
        return self._shows([{"role": role, "content": MARK} for role in ("system", "user", "assistant")], 3)

    @cached_property
    def _takes_repeats(self) -> bool:
        return self._shows([{"role": "user", "content": MARK}] * 2, 2)

    @cached_property
    def _knows_tools(self) -> bool:
        schema = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
        tool = {"type": "function", "function": {"name": "f", "description": MARK, "parameters": schema}}
        call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"x": MARK}}]}
        turns = read_cell([{"role": "user", "content": "?"}, call, {"role": "tool", "content": MARK}], "")
        return self._shows([{"role": "tools", "content": [tool]}, *turns], 3)  # type: ignore[misc]

    def _shows(self, turns: list[Message], marks: int) -> bool:
        """Templates refuse what they do not know, or leave it out."""
        try:
            return self._apply(turns, generation_prompt=False).count(MARK) >= marks
        except UsageError:
            return False

    def _takes(self, prompt: list[Message], example: Example) -> bool:
        """Some templates that know tools take only one call at a time, or leave out the words beside it."""
        answers = [answer for answer in (example.chosen, example.rejected) if answer]
        try:
            text = self.prompt_text(prompt)
            self.earlier_answers(prompt, text)
            text += "".join(self.whole_text(prompt, answer) for answer in answers)
        except UsageError:
            return False
        said = answers + [turn["content"] for turn in prompt]
        return all(each.words.rpartition("</think>")[2].strip() in text for each in said if isinstance(each, Calls))

    def _render(self, turns: list[Message], generation_prompt: bool) -> str:
        """Where the template has no system role, the user says it; where it wants alternation, turns are joined."""
        has_unknown_role = not self._knows_system and any(turn["role"] == "system" for turn in turns)
        if has_unknown_role:
            turns = [turn | {"role": "user"} if turn["role"] == "system" else turn for turn in turns]
        if has_unknown_role or not self._takes_repeats:
            turns = alternating(turns)
        return self._apply(turns, generation_prompt)

    def _apply(self, turns: list[Message], generation_prompt: bool) -> str:
        variables = self.variables
        if turns and turns[0]["role"] == "tools":
            variables, turns = variables | {"tools": turns[0]["content"] or None}, list(map(_with_calls, turns[1:]))
        try:
            return self.tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=generation_prompt, **variables
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise UsageError(f"the chat template refuses the conversation: {first_line(error)}") from error


def _with_calls(turn: Message) -> Message:
    if not isinstance(text := turn["content"], Calls):
        return turn
    return turn | {"content": text.words, "tool_calls": [{"type": "function", "function": call} for call in text.calls]}


def exchange_starts(prompt: Prompt) -> list[int]:
    """Where the user's turns begin, in characters of a string or turns of a list."""
    if isinstance(prompt, str):
        return [match.start() for match in speakers(prompt) if match[1] == "Human"] or [0]
    return [index for index, turn in enumerate(prompt) if turn["role"] == "user"] or [0]


def without_oldest(prompt: Prompt, exchanges: int) -> Prompt:
    """Drops whole exchanges. What comes before the first, such as a system turn, stays, as do later system turns."""
    starts = exchange_starts(prompt)
    first, kept = starts[0], starts[exchanges]
    if isinstance(prompt, str):
        return prompt[:first] + prompt[kept:]
    return prompt[:first] + [turn for turn in prompt[first:kept] if turn["role"] == "system"] + prompt[kept:]
