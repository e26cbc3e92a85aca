"""From examples to the tokens of each step, within a length limit and with every loss counted."""

import bisect
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from tercet.config.errors import UsageError
from tercet.data.layouts import Example
from tercet.data.packing import Row, Tokens
from tercet.data.template import Prompt, Template, exchange_starts, without_oldest

Encoded = TypeVar("Encoded")


class Dropped(Exception):
    """A row that a step cannot use, and why."""


@dataclass(frozen=True)
class Question:
    """A prompt of step 3."""

    example: Example
    tokens: np.ndarray


@dataclass
class Encoder:
    template: Template
    limit: int
    counts: Counter[str] = field(default_factory=Counter)
    """Rows that were dropped or cut, by reason."""
    uncut: int = 0
    """The length that the last row had before anything was cut."""

    def encode_all(self, encode: Callable[["Encoder", Example], Encoded], examples: Iterable[Example]) -> list[Encoded]:
        rows = []
        for example in examples:
            before = self.counts.copy()
            try:
                rows.append(encode(self, example))
            except Dropped as reason:
                self.counts = before  # a row that was cut and then dropped counts once
                self.counts[f"dropped ({reason})"] += 1
            except UsageError as error:
                raise UsageError(f"{example.place}: {error}.") from error
        return rows

    def demonstration(self, example: Example) -> Row:
        """Step 1: read where the next token is the assistant's."""
        if example.is_text and isinstance(example.prompt, str):
            return self._text(example.prompt)
        example = example.up_to_last_answer()
        if not example.chosen or example.chosen.isspace():
            raise Dropped("no answer")
        answer = self.template.answer(example, example.chosen)
        _, (tokens, trained, prompt_length) = self._fit(
            example, lambda prompt: self._demonstration(prompt, answer), lambda encoded: len(encoded[0])
        )
        self._check_room(prompt_length, len(tokens))
        # A cut answer loses its stop token with its end, so the model does not learn to stop in mid-sentence.
        return (Tokens(tokens[: self.limit], np.flatnonzero(trained[1 : self.limit])),)

    def pair(self, example: Example) -> Row:
        """Step 2: both conversations, each read at its last token."""
        prompt, whole = self._conversations(example, _both_answers(example))
        if (longest := max(map(len, whole))) > self.limit:
            closing = self.template.encode(self.template.closing(prompt))
            self._check_room(len(self._prompt_tokens(prompt)) + len(closing), longest)
        return self._distinct([self._closed(prompt, tokens) for tokens in whole], longest)

    def answer_pair(self, example: Example) -> Row:
        """DPO: both conversations as step 1 has them, each read on its last answer alone."""
        answers = [self.template.answer(example, answer) for answer in _both_answers(example)]
        _, both = self._fit(
            example,
            lambda prompt: [self._demonstration(prompt, answer) for answer in answers],
            lambda encoded: max(len(tokens) for tokens, _, _ in encoded),
        )
        start, longest = both[0][2], max(len(tokens) for tokens, _, _ in both)
        self._check_room(start, longest)
        cut = [tokens[: self.limit] for tokens, _, _ in both]
        return self._distinct([Tokens(tokens, np.arange(start - 1, len(tokens) - 1)) for tokens in cut], longest)

    def scored(self, example: Example) -> Row:
        """Step 3's view of `chosen`, which is step 2's. It never drops a row, since every answer needs a score."""
        prompt, (tokens,) = self._conversations(example, [example.chosen or ""])
        self.counts["cut (answer too long)"] += len(tokens) > self.limit
        return (self._closed(prompt, tokens),)

    def question(self, example: Example) -> Question:
        """Step 3: the tokens that step 1 puts before the answer."""
        example = self.asked(example)
        _, tokens = self._fit(example, self._prompt_tokens, len)
        if len(tokens) > self.limit:
            raise Dropped("last question too long")
        return Question(example, np.array(tokens, dtype=np.int32))

    def asked(self, example: Example) -> Example:
        """Without a trailing turn of the assistant's, unless it is plain text that an answer continues."""
        is_answered = [turn["role"] for turn in example.turns[-1:]] == ["assistant"]
        if is_answered and not isinstance(self.template.prompt(example), str):
            return replace(example, prompt=example.turns[:-1])
        return example

    def _text(self, text: str) -> Row:
        tokens = self.template.encode(self.template.whole_text(text.removesuffix(self.template.closing("")), ""))
        self.uncut = len(tokens)
        self.counts["cut (text too long)"] += len(tokens) > self.limit
        return (Tokens(np.array(tokens[: self.limit], dtype=np.int32), np.arange(min(len(tokens), self.limit) - 1)),)

    def _prompt_tokens(self, prompt: Prompt) -> list[int]:
        return self.template.encode(self.template.prompt_text(prompt))

    def _demonstration(self, prompt: Prompt, answer: str) -> tuple[np.ndarray, np.ndarray, int]:
        """The tokens, which of them are the assistant's, and the length of the prompt."""
        text = self.template.prompt_text(prompt)
        encoding = self.template.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        tokens, offsets = encoding["input_ids"], np.array(encoding["offset_mapping"])
        trained = np.zeros(len(tokens), dtype=bool)
        for start, end in self.template.earlier_answers(prompt, text):
            trained |= (offsets[:, 1] > start) & (offsets[:, 0] < end)
        answer_text = self.template.answer_text(prompt, text, answer)
        whole = self.template.encode(text + answer_text)
        if whole[: len(tokens)] != tokens:  # a token straddles the border, which no sampled answer can do
            whole = tokens + self.template.encode(answer_text)
        trained = np.concatenate([trained, np.ones(len(whole) - len(tokens), dtype=bool)])
        return np.array(whole, dtype=np.int32), trained, len(tokens)

    def _conversations(self, example: Example, answers: list[str]) -> tuple[Prompt, list[list[int]]]:
        def encode(prompt: Prompt) -> list[list[int]]:
            texts = (self.template.whole_text(prompt, self.template.answer(example, answer)) for answer in answers)
            return [self.template.encode(text) for text in texts]

        return self._fit(example, encode, lambda whole: max(map(len, whole)))

    def _closed(self, prompt: Prompt, tokens: list[int]) -> Tokens:
        """A cut conversation keeps its closing, since that is where the score is read."""
        if len(tokens) > self.limit:
            closing = self.template.encode(self.template.closing(prompt))
            tokens = tokens[: self.limit - len(closing)] + closing
        return Tokens(np.array(tokens, dtype=np.int32), np.array([len(tokens) - 1]))

    def _distinct(self, pair: list[Tokens], longest: int) -> Row:
        if np.array_equal(pair[0].ids, pair[1].ids):
            raise Dropped("identical answers" if longest <= self.limit else "identical after truncation")
        return tuple(pair)

    def _check_room(self, without_answer: int, with_answer: int) -> None:
        if without_answer >= self.limit:
            raise Dropped("last question too long")
        self.counts["cut (answer too long)"] += with_answer > self.limit

    def _fit(
        self, example: Example, encode: Callable[[Prompt], Encoded], length: Callable[[Encoded], int]
    ) -> tuple[Prompt, Encoded]:
        """Drops as few of the oldest exchanges as will make the encoding fit, or else all but the last."""
        whole = self.template.prompt(example)
        if not isinstance(example.prompt, str) and not example.questions:
            raise Dropped("no user turn")
        encoded, droppable = encode(whole), len(exchange_starts(whole)) - 1
        self.uncut = length(encoded)
        if self.uncut <= self.limit or not droppable:
            return whole, encoded
        dropped = bisect.bisect(
            range(droppable), False, lo=1, key=lambda n: length(encode(without_oldest(whole, n))) <= self.limit
        )
        self.counts["cut (oldest turns)"] += 1
        prompt = without_oldest(whole, dropped)
        return prompt, encode(prompt)


def _both_answers(example: Example) -> list[str]:
    if example.chosen is None or example.rejected is None:
        raise Dropped("not two answers to one prompt")
    return [example.chosen, example.rejected]
