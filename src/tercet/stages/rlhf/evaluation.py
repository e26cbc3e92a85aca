"""Step 3 on held-out prompts, and the actor that has done best on them."""

import hashlib
import json
import shutil
from collections.abc import Sequence

from tercet.config.rlhf import RlhfConfig
from tercet.data.tokens import Question
from tercet.models.export import export
from tercet.runtime import ranks
from tercet.runtime.intervals import standard_error
from tercet.runtime.log import Metrics, RunLog, timed
from tercet.runtime.results import BEST, BEST_RECORD, PARTIAL_BEST, read_best
from tercet.stages.common.run import Run
from tercet.stages.rlhf.roles import Roles, Stream


def evaluate(roles: Roles, questions: Sequence[Question], log: RunLog, step: int) -> Metrics:
    """Every evaluation draws the same random numbers, so a change in the answers is a change in the policy."""
    actor = roles.actor
    metrics: Metrics = {}
    if not questions:
        return metrics
    with timed(metrics, "evaluation"):
        rollout = actor.answer(list(questions), [roles.config.seed, Stream.EVALUATION])
        scores = {"score": roles.rewards.score(rollout).raw}
        metrics["eval/reward"] = scores["score"].mean()
        metrics["eval/answer_length"] = rollout.mask.sum(1).float().mean()
        if roles.judge:
            scores["judge"] = roles.judge.score(rollout.examples)
            metrics["eval/judge"] = scores["judge"].mean()
            if len(questions) > 1:
                metrics["eval/judge_error"] = standard_error(scores["judge"].tolist())
        if roles.reference is not None:
            logprobs = rollout.sampler_logprobs
            if logprobs is None:
                logprobs = rollout.read_by(actor.engine.module, actor.budget)
            metrics["eval/kl"] = (logprobs - rollout.read_by(roles.reference, actor.budget)).sum(1).mean()
    columns = {name: values.tolist() for name, values in scores.items()}
    texts = ({"prompt": example.last_question, "answer": example.chosen} for example in rollout.examples)
    log.samples(step, [text | {name: columns[name][n] for name in columns} for n, text in enumerate(texts)])
    return metrics


def keep_best(run: Run[RlhfConfig], roles: Roles, step: int, metrics: Metrics) -> None:
    """Exports the actor to actor_best/ if no evaluation after step 0 has scored as high.

    The score to beat lies with the model and not in the checkpoint, which may be older than the model.
    """
    name = "eval/judge" if roles.judge else "eval/reward"
    if name not in metrics:
        return
    # Scores do not compare once the judge has changed between tries, or what --resume_with_changes lets change.
    scale = json.dumps([run.config.eval_reward_fn, run.start.identity], sort_keys=True)
    score, digest = float(metrics[name]), hashlib.sha256(scale.encode()).hexdigest()
    is_best = False
    if ranks.is_main():
        _finish_replacing(run)
        if best := read_best(run.folder):
            # The same answers score the same but for rounding, which depends on how the batch is split.
            is_best = score > best["score"] + 1e-5 * (1 + abs(score)) or digest != best["scale"]
        else:  # without --eval_interval the last actor is the only one that is scored
            is_best = bool(run.config.eval_interval)
    if ranks.gathered(is_best)[0]:
        export(roles.actor.engine.module, run.template, run.manifest, run.folder / PARTIAL_BEST)
        if ranks.is_main():
            record = run.folder / PARTIAL_BEST / f"{BEST_RECORD}.partial"
            record.write_text(json.dumps({"step": step, "metric": name, "score": score, "scale": digest}) + "\n")
            record.rename(record.with_name(BEST_RECORD))
            _finish_replacing(run)


def _finish_replacing(run: Run[RlhfConfig]) -> None:
    """The old best goes only once the new one is whole, which its record shows."""
    if (run.folder / PARTIAL_BEST / BEST_RECORD).exists():
        shutil.rmtree(run.folder / BEST, ignore_errors=True)
        (run.folder / PARTIAL_BEST).rename(run.folder / BEST)
    shutil.rmtree(run.folder / PARTIAL_BEST, ignore_errors=True)
