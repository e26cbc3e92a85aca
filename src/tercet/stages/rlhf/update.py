"""Trains the actor and the critic on one rollout's experience."""

import itertools
import math
from collections import defaultdict
from statistics import fmean

import numpy as np
import torch

from tercet.algorithms import losses
from tercet.algorithms.kl import ESTIMATORS
from tercet.algorithms.masked import cleared, padded
from tercet.algorithms.weights import AGGREGATIONS, importance_weights
from tercet.data.packing import PackedBatch, Row, read_count
from tercet.runtime.log import Metrics, timed
from tercet.stages.common.passes import Objective, update
from tercet.stages.rlhf.experience import Experience
from tercet.stages.rlhf.roles import Roles

# These describe the rollout only in its first minibatch, before the policy has moved.
FIRST_MINIBATCH = ("ppo/first_ratio_gap", "rollout/logprob_gap", "kl/sequence")


def learn(
    roles: Roles, experience: Experience, kl_coef: float, seed: list[int], metrics: Metrics, train_actor: bool = True
) -> None:
    config, rollout, random = roles.config, experience.rollout, np.random.default_rng(seed)
    size, count = roles.algorithm.minibatch_size, len(rollout.rows)
    orders = [random.permutation(count).tolist() for _ in range(config.ppo_epochs)]
    history = defaultdict(list)
    for minibatch in (order[start : start + size] for order in orders for start in range(0, count, size)):
        results: dict[str, float] = {}
        if roles.critic and experience.values is not None and experience.returns is not None:
            with timed(metrics, "critic"):
                results |= roles.critic.update(rollout, minibatch, experience.values, experience.returns)
        if train_actor:
            with timed(metrics, "actor"):
                results |= update_actor(roles, experience, minibatch, kl_coef, int(random.integers(2**62)))
        for name, value in results.items():
            history[name].append(value)
        if results.get("ppo/approx_kl", 0.0) > (config.target_kl or math.inf):
            break
    metrics["ppo/updates"] = len(history.get("actor/loss", ()))
    for name, values in history.items():
        summary = values[0] if name in FIRST_MINIBATCH else values[-1] if "skipped" in name else fmean(values)
        metrics.setdefault(name, summary)


def update_actor(
    roles: Roles, experience: Experience, minibatch: list[int], kl_coef: float, seed: int
) -> dict[str, float]:
    rows = [experience.rollout.rows[row] for row in minibatch]
    parts = [(rows, _policy_objective(roles, experience, minibatch, kl_coef, seed))]
    if roles.plain_text:
        blocks = list(itertools.islice(roles.plain_text, len(minibatch)))
        parts.append((blocks, _pretraining_objective(roles, blocks)))
    result = update(roles.actor.engine, parts, roles.actor.budget, "actor")
    if roles.ema:
        roles.ema.update()
    return {name if "/" in name else f"actor/{name}": value for name, value in result.items()}


def _policy_objective(
    roles: Roles, experience: Experience, minibatch: list[int], kl_coef: float, seed: int
) -> Objective:
    config, algorithm, rollout = roles.config, roles.algorithm, experience.rollout
    sampler, reference = rollout.sampler_logprobs, experience.reference_logprobs

    # What depends on the whole minibatch is settled here, before it is cut into micro-batches.
    whole_mask, advantages = rollout.mask[minibatch], experience.advantages[minibatch]
    weights = AGGREGATIONS[algorithm.aggregation](whole_mask.float(), roles.actor.sampling.max_tokens)
    marked = torch.zeros_like(whole_mask)
    if algorithm.loss.selector:
        known = sampler if experience.old_logprobs is None else experience.old_logprobs
        assert known is not None
        marked = losses.mark(
            algorithm.loss.selector, known[minibatch], advantages, whole_mask, algorithm.settings, seed
        )

    def objective(indices: list[int], batch: PackedBatch) -> dict[str, torch.Tensor]:
        rows, mask = [minibatch[index] for index in indices], whole_mask[indices]
        outputs = roles.actor.engine(batch, entropy="trained" if config.entropy_coef else "measured")
        logprobs, entropy = (padded(x, mask) for x in outputs.unbind(1))
        old = logprobs.detach() if experience.old_logprobs is None else experience.old_logprobs[rows]
        shown = {"entropy": entropy, "ppo/first_ratio_gap": (logprobs - old).abs()}
        shown["ppo/approx_kl"] = ESTIMATORS["k3"](old - logprobs)

        importance = None
        if sampler is not None:
            shown["rollout/logprob_gap"] = (logprobs - sampler[rows]).abs()
            if algorithm.tis_cap:
                band = config.tis_imp_ratio_floor, algorithm.tis_cap
                importance, truncated = importance_weights(old, sampler[rows], mask, config.tis_mode, *band)
                shown |= {"tis/mean_weight": importance, "tis/truncated_share": truncated}
        inputs = losses.Inputs(logprobs, old, advantages[indices], mask, marked[indices], algorithm.settings)
        loss, shown["ppo/clip_fraction"] = algorithm.loss(inputs, importance)
        loss = loss - config.entropy_coef * entropy

        sums = {name: cleared(values.detach(), mask).sum() / whole_mask.sum() for name, values in shown.items()}
        if reference is not None and algorithm.kl_in_loss:
            log_ratio = cleared(logprobs - reference[rows], mask)
            loss = loss + kl_coef * ESTIMATORS[algorithm.kl_estimator](log_ratio)
            sums["kl/sequence"] = log_ratio.sum() / len(minibatch)
        return {"loss": (weights[indices] * loss).sum(), **sums}

    return objective


def _pretraining_objective(roles: Roles, blocks: list[Row]) -> Objective:
    tokens = sum(map(read_count, blocks))

    def objective(_: list[int], batch: PackedBatch) -> dict[str, torch.Tensor]:
        loss = -roles.actor.engine(batch, temperature=1.0).sum() / tokens
        return {"loss": roles.config.unsup_coef * loss, "unsup_loss": loss}

    return objective
