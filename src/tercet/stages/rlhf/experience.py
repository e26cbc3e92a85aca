"""Turns a rollout into experience, which is made once and then only read."""

from dataclasses import dataclass

import torch

from tercet.algorithms.advantages import gae, token_rewards
from tercet.algorithms.masked import masked_mean, whitened
from tercet.config.rlhf import OldLogprobs
from tercet.runtime.log import Metrics, timed
from tercet.stages.rlhf.actor import Rollout
from tercet.stages.rlhf.roles import Roles


@dataclass(frozen=True)
class Experience:
    """Tensors are [rows, longest answer], and hold 0.0 in the padding."""

    rollout: Rollout
    old_logprobs: torch.Tensor | None
    """None where the rollout's only update uses its own log-probs."""
    values: torch.Tensor
    returns: torch.Tensor
    advantages: torch.Tensor


def make_experience(roles: Roles, rollout: Rollout, metrics: Metrics) -> Experience:
    config, budget, mask = roles.config, roles.actor.budget, rollout.mask

    logprobs, metrics["perf/old_logprob_seconds"] = rollout.sampler_logprobs, 0.0
    if roles.old_logprobs is OldLogprobs.RECOMPUTED:
        with timed(metrics, "old_logprob"):
            logprobs = rollout.read_by(roles.actor.engine.module, budget)
        if rollout.sampler_logprobs is not None:
            metrics["rollout/logprob_gap"] = masked_mean((logprobs - rollout.sampler_logprobs).abs(), mask)

    kl = torch.zeros_like(mask, dtype=torch.float32)
    if roles.reference is not None:
        assert logprobs is not None
        with timed(metrics, "reference"):
            kl = logprobs - rollout.read_by(roles.reference, budget)
        metrics["kl/sequence"] = kl.sum(1).mean()

    with timed(metrics, "reward"):
        raw_scores = roles.reward.score(rollout.examples)
    scores = roles.reward.standardised(raw_scores) - config.missing_eos_penalty * ~rollout.finished
    rewards = token_rewards(scores, config.kl_coef * kl, mask)

    with timed(metrics, "value"):
        values = rollout.read_by(roles.critic.module, budget)
    advantages = gae(rewards, values, mask, config.gamma, config.gae_lambda)

    metrics["reward/mean"] = raw_scores.mean()
    metrics["reward/shaped"] = rewards.sum(1).mean()
    metrics["rollout/answer_length"] = mask.sum(1).float().mean()
    metrics["rollout/finished_share"] = rollout.finished.float().mean()
    old_logprobs = None if roles.old_logprobs is OldLogprobs.DETACHED else logprobs
    return Experience(rollout, old_logprobs, values, advantages + values, whitened(advantages, mask))
