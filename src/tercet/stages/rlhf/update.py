"""Trains the actor and the critic on one rollout's experience."""

from collections import defaultdict
from statistics import fmean

import numpy as np
import torch

from tercet.algorithms.losses import policy_loss, value_loss
from tercet.algorithms.masked import padded
from tercet.data.packing import PackedBatch
from tercet.runtime import ranks
from tercet.runtime.log import Metrics, timed
from tercet.stages.common.passes import update
from tercet.stages.rlhf.experience import Experience
from tercet.stages.rlhf.roles import Roles


def learn(roles: Roles, experience: Experience, seed: list[int], metrics: Metrics, train_actor: bool) -> None:
    config, random = roles.config, np.random.default_rng(seed)
    size = config.minibatch_size(ranks.count())
    history = defaultdict(list)
    for _ in range(config.ppo_epochs):
        order = random.permutation(len(experience.rollout.rows)).tolist()
        for minibatch in (order[start : start + size] for start in range(0, len(order), size)):
            with timed(metrics, "critic"):
                results = update_critic(roles, experience, minibatch)
            if train_actor:
                with timed(metrics, "actor"):
                    results |= update_actor(roles, experience, minibatch)
            for name, value in results.items():
                history[name].append(value)
    # The gaps say whether the arithmetic agrees only before the policy has moved.
    for name, values in history.items():
        metrics.setdefault(name, values[0] if name.endswith("_gap") else fmean(values))


def update_actor(roles: Roles, experience: Experience, minibatch: list[int]) -> dict[str, float]:
    config, engine, rollout = roles.config, roles.actor.engine, experience.rollout
    tokens = rollout.mask[minibatch].sum()

    def objective(indices: list[int], batch: PackedBatch) -> dict[str, torch.Tensor]:
        rows = [minibatch[index] for index in indices]
        mask = rollout.mask[rows]
        logprobs, entropy = (padded(x, mask) for x in engine(batch, with_entropy=True).unbind(1))
        old = logprobs.detach() if experience.old_logprobs is None else experience.old_logprobs[rows]
        clips = config.clip_ratio_low, config.clip_ratio_high, config.dual_clip
        loss, clipped = policy_loss(logprobs, old, experience.advantages[rows], mask, *clips)
        per_token = {
            "loss": loss,
            "entropy": entropy,
            "ppo/clip_fraction": clipped,
            "ppo/first_ratio_gap": (logprobs - old).abs(),
        }
        if rollout.sampler_logprobs is not None:
            per_token["rollout/logprob_gap"] = (logprobs - rollout.sampler_logprobs[rows]).abs()
        return {name: values[mask].sum() / tokens for name, values in per_token.items()}

    result = update(engine, [rollout.rows[row] for row in minibatch], objective, roles.actor.budget, "actor")
    return {name if "/" in name else f"actor/{name}": value for name, value in result.items()}


def update_critic(roles: Roles, experience: Experience, minibatch: list[int]) -> dict[str, float]:
    rollout = experience.rollout
    tokens = rollout.mask[minibatch].sum()

    def objective(indices: list[int], batch: PackedBatch) -> dict[str, torch.Tensor]:
        rows = [minibatch[index] for index in indices]
        mask = rollout.mask[rows]
        values = padded(roles.critic(batch), mask)
        loss = value_loss(values, experience.values[rows], experience.returns[rows], mask, roles.config.value_clip)
        return {"loss": loss.sum() / tokens}

    result = update(roles.critic, [rollout.rows[row] for row in minibatch], objective, roles.actor.budget, "critic")
    return {f"critic/{name}": value for name, value in result.items()}
