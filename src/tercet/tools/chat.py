"""`tercet chat`. Only the model's answers go to stdout, so that a pipe gets nothing else."""

import importlib
import io
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from tercet.config.errors import UsageError
from tercet.config.tools import ChatConfig
from tercet.data.layouts import Example
from tercet.data.tokens import Dropped, Encoder, Question
from tercet.rollout.engine import Frozen
from tercet.runtime.failures import explained
from tercet.runtime.text import printable
from tercet.stages.common.formats import format_notes, template_of
from tercet.stages.rlhf.actor import Actor
from tercet.stages.rlhf.inputs import open_model
from tercet.tools.models import frozen_actor, idle_notes, start

Exchange = tuple[str, str]
"""What the user said, and what the model answered."""


def run(config: ChatConfig) -> None:
    checkpoint = open_model(config.model_name_or_path, config)
    checkpoint.require_language_model()
    step = start(config).fitted_to(checkpoint.context)
    template = template_of(checkpoint, step, [])
    raw_turn = config.raw_turn if template.prompt_format == "raw" else None
    notes = format_notes(step, template, checkpoint, [_example([], "", raw_turn)])
    for topic, text in (*notes, *idle_notes(step, [checkpoint], None)):
        _note(f"{topic}: {text}")
    if not raw_turn and config.raw_turn != ChatConfig.raw_turn:
        _note("no effect: --raw_turn: the format is chat")
    assert step.max_prompt_seq_len
    actor, encoder = frozen_actor(checkpoint, template, step), Encoder(template, step.max_prompt_seq_len)

    history: list[Exchange] = []
    for turn, line in enumerate(itertools.takewhile("/quit".__ne__, _lines())):
        if line == "/clear":
            history.clear()
            continue
        try:
            question = _question(encoder, history, line, raw_turn)
        except UsageError as error:
            if not sys.stdin.isatty():
                raise
            _note(str(error))
            continue
        with explained("generate"):
            history.append((line, _answer(actor, question, [config.seed, turn])))


def _lines() -> Iterator[str]:
    """The user's turns."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    if sys.stdin.isatty():
        importlib.import_module("readline")  # gives `input` line editing and a history
        _note("/clear starts a new conversation, Ctrl-C stops an answer, and /quit or Ctrl-D ends.")
    while True:
        try:
            line = input("\n> " if sys.stdin.isatty() and sys.stdout.isatty() else "").strip()
        except EOFError:
            return
        if line:
            yield line


def _example(history: list[Exchange], line: str, raw_turn: str | None) -> Example:
    exchanges = [*history, (line, "")]
    if raw_turn:
        return Example("".join(raw_turn.replace("{}", said) + answer for said, answer in exchanges))
    turns = zip(itertools.cycle(("user", "assistant")), itertools.chain(*exchanges))
    return Example([{"role": role, "content": content} for role, content in turns][:-1])


def _question(encoder: Encoder, history: list[Exchange], line: str, raw_turn: str | None) -> Question:
    """Takes from `history` the oldest exchanges that no longer fit.

    The encoder would do that alone for chat turns, but it cannot see where a --raw_turn begins.
    """
    for dropped in range(len(history) + 1):
        encoder.counts.clear()
        try:
            question = encoder.question(_example(history[dropped:], line, raw_turn))
        except Dropped:
            continue
        if not encoder.counts or dropped == len(history):
            if dropped:
                _note(f"(to fit {encoder.limit:,} tokens, the model no longer sees the oldest turns)")
            del history[:dropped]
            return question
    raise UsageError(f"That turn alone is over {encoder.limit:,} tokens. Shorten it, or raise --max_prompt_seq_len.")


@dataclass
class _Stream:
    """Prints a growing text."""

    shown: str = ""

    def show(self, text: str) -> None:
        if new := text[len(self.shown) :]:
            print(printable(new, "\n\t"), end="", flush=True)
            self.shown = text


def _answer(actor: Actor[Frozen], question: Question, seed: list[int]) -> str:
    stream, is_cut = _Stream(), False
    try:
        # A character may take several tokens, and until its last one it decodes as U+FFFD.
        rollout = actor.answer(
            [question], seed, lambda so_far: stream.show(actor.text(question, so_far).rstrip("\ufffd"))
        )
        stream.show(rollout.examples[0].chosen or "")
        is_cut = not rollout.finished[0]
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
    print(flush=True)
    if is_cut:
        _note(f"(cut at --max_answer_seq_len {actor.sampling.max_tokens})")
    return stream.shown


def _note(text: str) -> None:
    print(text, file=sys.stderr)
