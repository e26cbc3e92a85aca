"""`tercet compare`: each model answers the same held-out prompts, and each judge scores every answer."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from tercet.config.errors import UsageError
from tercet.config.rlhf import RlhfConfig
from tercet.config.tools import CompareConfig
from tercet.data.layouts import Example
from tercet.data.order import evenly_spaced
from tercet.data.template import Template
from tercet.data.tokens import Encoder, Question
from tercet.models.loading import Checkpoint
from tercet.rollout.engine import Frozen, with_answer
from tercet.runtime import ranks
from tercet.runtime.failures import explained
from tercet.runtime.log import say
from tercet.stages.common.formats import format_notes, template_of
from tercet.stages.rlhf.actor import Actor, Rollout
from tercet.stages.rlhf.functions import RewardFunction, load_function
from tercet.stages.rlhf.inputs import open_model
from tercet.stages.rlhf.reward_model import RewardModel, label_index, own_format
from tercet.stages.rlhf.roles import Stream
from tercet.tools.comparison import Answer, show, summary
from tercet.tools.held_out import rows_to_judge
from tercet.tools.models import frozen_actor, frozen_reward_model, idle_notes, start

FILE_NAME = "comparison.json"


@dataclass(frozen=True)
class Entrant:
    checkpoint: Checkpoint
    template: Template
    questions: list[Question]
    """The same prompts for every model, each in its own format."""


@dataclass(frozen=True)
class Plan:
    """All that can be checked before weights load."""

    step: RlhfConfig
    entrants: list[Entrant]
    reward: Checkpoint | None
    functions: list[RewardFunction]


def run(config: CompareConfig) -> None:
    path, made_from = Path(config.output_dir or "", FILE_NAME), _made_from(config)
    result = _stored(path) if config.output_dir else {}
    if result.get("made_from") == made_from:
        say("finished", f"{path} already holds this comparison")
    else:
        checked = plan(config)
        if config.output_dir:
            _write(path, None)
        result = {"made_from": made_from, **_compare(checked)}
        if config.output_dir:
            _write(path, result)
            say("saved", str(path))
    if ranks.is_main():
        show(result, config.shown_prompts)


def plan(config: CompareConfig) -> Plan:
    step = replace(start(config), data_path=config.eval_data_path or config.data_path)
    functions = [load_function(name) for name in config.functions]
    checkpoints = [open_model(path, config) for path in config.model_name_or_path]
    for checkpoint in checkpoints:
        checkpoint.require_language_model()
    if reward := open_model(config.reward_model_name_or_path, config) if config.reward_model_name_or_path else None:
        label_index(reward, config.reward_label)
    for note in idle_notes(step, checkpoints, reward):
        say(*note)
    step = step.fitted_to(min(checkpoint.context for checkpoint in checkpoints))
    rows, warnings = rows_to_judge(step, checkpoints, whole=bool(config.eval_data_path))
    for warning in warnings:
        say("warning", f"{warning}; given as --data_path, only its held-out prompts are asked")
    # A prompt that several rows repeat would count as several independent trials.
    different = list({repr(row.prompt): row for row in rows}.values())
    asked = evenly_spaced(different, config.max_prompts)
    entrants = _entrants(checkpoints, asked, step)
    kept = [question.example for question in entrants[0].questions]
    for function in functions:
        function.check_rows(kept)
    dropped = f"; {len(asked) - len(kept):,} dropped (too long, or no user turn)" * (len(kept) < len(asked))
    say("prompts", f"{len(kept):,} of {len(different):,} held out, from {', '.join(step.data_path)}{dropped}")
    return Plan(step, entrants, reward, functions)


def _entrants(checkpoints: list[Checkpoint], rows: list[Example], step: RlhfConfig) -> list[Entrant]:
    """With the prompts that fit every model."""
    assert step.max_prompt_seq_len
    templates = [template_of(checkpoint, step, rows) for checkpoint in checkpoints]
    notes = (note for pair in zip(templates, checkpoints, strict=True) for note in format_notes(step, *pair, rows))
    for topic, text in dict.fromkeys(notes):
        say(topic, text)
    encoders = [Encoder(template, step.max_prompt_seq_len) for template in templates]
    encoded = ([found for each in encoders for found in each.encode_all(Encoder.question, [row])] for row in rows)
    kept = [questions for questions in encoded if len(questions) == len(encoders)]
    if not kept:
        raise UsageError(f"No held-out prompt is left at --max_prompt_seq_len {step.max_prompt_seq_len}. Raise it.")
    return list(map(Entrant, checkpoints, templates, map(list, zip(*kept, strict=True))))


def _compare(plan: Plan) -> dict[str, Any]:
    with explained("comparison"):
        rollouts, kls = _answer(plan)
        judges: dict[str, RewardModel | RewardFunction] = {}
        if plan.reward:
            step = own_format(plan.reward, plan.step)
            judges[plan.reward.path] = frozen_reward_model(plan.reward, step, rollouts[0].examples)
        judges |= {function.name: function for function in plan.functions}
        answers = [_judged(rollout, kl, judges) for rollout, kl in zip(rollouts, kls, strict=True)]
    prompts = [example.last_question for example in rollouts[0].examples]
    return summary([entrant.checkpoint.path for entrant in plan.entrants], prompts, answers)


def _answer(plan: Plan) -> tuple[list[Rollout], list[torch.Tensor | None]]:
    """Each model's answers and their KL. The baseline stays loaded, and the others take turns beside it."""
    first = plan.entrants[0]
    seed = [plan.step.seed, Stream.EVALUATION]  # step 3's, and the same for all, which takes noise out of the pairs
    baseline = frozen_actor(first.checkpoint, first.template, plan.step)

    def answer(entrant: Entrant) -> tuple[Rollout, torch.Tensor | None]:
        actor = baseline if entrant is first else frozen_actor(entrant.checkpoint, entrant.template, plan.step)
        backend = "Tercet's decoder" if actor.engine.fast else "DeepSpeed's HybridEngineRollout"
        say("answers", f"{entrant.checkpoint.path}: up to {actor.sampling.max_tokens:,} tokens, by {backend}")
        rollout = actor.answer(entrant.questions, seed)
        comparable = entrant is not first and first.checkpoint.has_vocabulary_of(entrant.checkpoint)
        return rollout, _kl(rollout, actor, baseline, first.questions) if comparable else None

    results = [answer(entrant) for entrant in plan.entrants]
    return [rollout for rollout, _ in results], [kl for _, kl in results]


def _kl(rollout: Rollout, actor: Actor[Frozen], baseline: Actor[Frozen], questions: list[Question]) -> torch.Tensor:
    """[rows]: the log of how much likelier each answer is under its model. The baseline reads its own prompts."""
    pairs = zip(questions, rollout.rows, strict=True)
    moved = replace(
        rollout, rows=[(with_answer(question.tokens, row.ids[row.reads + 1]),) for question, (row,) in pairs]
    )
    own = rollout.read_by(actor.engine.module, actor.budget)
    return (own - moved.read_by(baseline.engine.module, baseline.budget)).sum(1)


def _judged(rollout: Rollout, kl: torch.Tensor | None, judges: dict[str, RewardModel | RewardFunction]) -> list[Answer]:
    scores = {name: judge.score(rollout.examples).tolist() for name, judge in judges.items()}
    return [
        Answer(
            text=example.chosen or "",
            tokens=int(rollout.mask[n].sum()),
            finished=bool(rollout.finished[n]),
            kl=None if kl is None else float(kl[n]),
            scores={name: values[n] for name, values in scores.items()},
        )
        for n, example in enumerate(rollout.examples)
    ]


def _made_from(config: CompareConfig) -> dict[str, Any]:
    """The flags, and when the files that they name last changed."""
    names = [*config.model_name_or_path, *config.data_path, *config.eval_data_path, config.reward_model_name_or_path]
    paths = [Path(name) for name in (*names, *(function.rpartition(":")[0] for function in config.functions)) if name]
    files = [file for path in paths for file in (path.iterdir() if path.is_dir() else [path]) if file.is_file()]
    changed = {str(file): file.stat().st_mtime_ns for file in files if file.name not in (FILE_NAME, "report.html")}
    return json.loads(json.dumps(asdict(replace(config, shown_prompts=0)) | {"changed": changed}))


def _stored(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):  # there is none, or only half of one
        return {}


def _write(path: Path, result: dict[str, Any] | None) -> None:
    """Without a result it makes the folder, so that a wrong --output_dir costs no work."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if result and ranks.is_main():
            path.write_text(json.dumps(result, indent=1) + "\n")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another --output_dir.") from error
