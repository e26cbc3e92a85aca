"""Turns a rollout into experience, which is made once and then only read."""

from dataclasses import dataclass, replace

import torch

from tercet.algorithms import advantages, diagnostics
from tercet.algorithms.kl import ESTIMATORS
from tercet.algorithms.masked import masked_mean
from tercet.config.rlhf import OldLogprobs
from tercet.runtime.log import Metrics, timed
from tercet.stages.rlhf.actor import Rollout
from tercet.stages.rlhf.roles import Roles


@dataclass(frozen=True)
class Experience:
    """Tensors are [rows, longest answer], and hold 0.0 in the padding."""

    rollout: Rollout
    advantages: torch.Tensor
    old_logprobs: torch.Tensor | None
    """None where the rollout's only update uses its own log-probs."""
    reference_logprobs: torch.Tensor | None
    values: torch.Tensor | None
    returns: torch.Tensor | None
    """None where there is no critic, or it has already had the rollout's only update."""


def make_experience(roles: Roles, rollout: Rollout, kl_coef: float, metrics: Metrics) -> Experience:
    config, algorithm, budget, mask = roles.config, roles.algorithm, roles.actor.budget, rollout.mask

    logprobs, metrics["perf/old_logprob_seconds"] = rollout.sampler_logprobs, 0.0
    if algorithm.old_logprobs is OldLogprobs.RECOMPUTED:
        with timed(metrics, "old_logprob"):
            logprobs = rollout.read_by(roles.actor.engine.module, budget)
        if rollout.sampler_logprobs is not None:
            metrics["rollout/logprob_gap"] = masked_mean((logprobs - rollout.sampler_logprobs).abs(), mask)

    reference, penalties = None, torch.zeros_like(mask, dtype=torch.float32)
    if roles.reference is not None:
        with timed(metrics, "reference"):
            reference = rollout.read_by(roles.reference, budget)
    if reference is not None and logprobs is not None:
        metrics["kl/sequence"] = (logprobs - reference).sum(1).mean()
        if not algorithm.kl_in_loss:
            penalties = kl_coef * ESTIMATORS[algorithm.kl_estimator](logprobs - reference)

    with timed(metrics, "reward"):
        scores = roles.rewards.score(rollout)
    group = config.num_samples_per_prompt
    inputs = advantages.Inputs(scores.shaped, penalties, mask, group, config.gamma, config.gae_lambda)

    values = returns = None
    if roles.critic and algorithm.updates_per_rollout == 1:
        with timed(metrics, "critic"):
            values, results = roles.critic.update_once(rollout, inputs)
        metrics.update(results)
    elif roles.critic:
        with timed(metrics, "value"):
            values = rollout.read_by(roles.critic.engine.module, budget)
        returns = advantages.returns(replace(inputs, values=values))

    metrics.update(scores.metrics)
    metrics["reward/mean"], metrics["reward/shaped"] = scores.raw.mean(), inputs.rewards.sum(1).mean()
    if group > 1:
        metrics["reward/equal_groups_share"] = (inputs.centred.abs().amax(1) < 1e-5).float().mean()
    metrics.update(_health(rollout, replace(inputs, values=values)))
    old_logprobs = None if algorithm.old_logprobs is OldLogprobs.DETACHED else logprobs
    estimates = algorithm.advantage.function(replace(inputs, values=values))
    return Experience(rollout, estimates, old_logprobs, reference, values, returns)


def _health(rollout: Rollout, inputs: advantages.Inputs) -> Metrics:
    lengths = rollout.mask.sum(1)
    rows = [(row[0].ids, length) for row, length in zip(rollout.rows, lengths.tolist(), strict=True)]
    prompts, texts = [ids[:-length].tobytes() for ids, length in rows], [each.chosen for each in rollout.examples]
    metrics: dict[str, torch.Tensor | float | None] = {
        "rollout/answer_length": lengths.float().mean(),
        "rollout/finished_share": rollout.finished.float().mean(),
        "rollout/repetition": diagnostics.repetition([ids[-length:].tolist() for ids, length in rows]),
        "rollout/same_answer_share": diagnostics.same_answer_share(prompts, texts),
    }
    if inputs.values is not None:
        returns = advantages.returns(inputs)
        metrics["critic/explained_variance"] = diagnostics.explained_variance(inputs.values, returns, inputs.mask)
    return {name: value for name, value in metrics.items() if value is not None}
