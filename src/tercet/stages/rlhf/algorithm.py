"""Looks the flags' names up in the tables of `tercet.algorithms`, and refuses what makes no sense together."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import TypeVar

from tercet.algorithms.advantages import ADVANTAGES, Advantage
from tercet.algorithms.losses import CLIPS, LOSSES, PolicyLoss, Settings
from tercet.algorithms.weights import AGGREGATIONS
from tercet.config.errors import UsageError
from tercet.config.rlhf import OldLogprobs, RlhfConfig
from tercet.runtime.log import say
from tercet.stages.common.run import say_idle

Entry = TypeVar("Entry")


@dataclass(frozen=True)
class Algorithm:
    advantage: Advantage
    loss: PolicyLoss
    settings: Settings
    aggregation: str
    kl_in_loss: bool
    kl_estimator: str
    old_logprobs: OldLogprobs
    tis_cap: float
    """0 where there are no importance weights."""
    minibatch_size: int
    updates_per_rollout: int


def resolve(config: RlhfConfig, batch_ranks: int, sampler_has_logprobs: bool) -> Algorithm:
    """Call it before weights load, and again once the probe has settled the rollout backend."""
    advantage, loss = (
        _look_up(ADVANTAGES, "advantage", config.advantage),
        _look_up(LOSSES, "loss_mode", config.loss_mode),
    )
    aggregation = config.loss_agg_mode or loss.aggregation or advantage.aggregation
    _look_up(AGGREGATIONS, "loss_agg_mode", aggregation)
    given = {field.name: getattr(config, field.name) for field in fields(Settings)}
    settings = Settings(**given | {name: getattr(loss, name) for name in CLIPS if given[name] is None})
    kl_in_loss = advantage.needs_groups if config.kl_in == "auto" else config.kl_in == "loss"
    estimator = ("k3" if kl_in_loss else "k1") if config.kl_estimator == "auto" else config.kl_estimator
    needs_logprobs = bool(loss.selector or (config.first_kl_coef and not kl_in_loss))
    old_logprobs = config.old_logprobs(batch_ranks, sampler_has_logprobs, needs_logprobs)
    updates = config.updates_per_rollout(batch_ranks)

    if advantage.needs_groups and config.num_samples_per_prompt < 2:
        raise UsageError(
            f"--advantage {config.advantage} compares the answers to one prompt, and there is only one. "
            "Give --num_samples_per_prompt 8, or at least 2."
        )
    if advantage.needs_groups and not kl_in_loss:
        raise UsageError(
            f"--advantage {config.advantage} cannot take the KL term in the reward: in a group of equal scores it "
            "would be all that sets the advantages. Use --kl_in loss."
        )
    if kl_in_loss and estimator == "k1":
        raise UsageError("--kl_estimator k1 does nothing in the loss: its expected gradient is zero. Use k3 or k2.")
    if loss.on_policy_only and updates > 1:
        raise UsageError(
            f"--loss_mode {config.loss_mode} has no ratio, so it is on-policy only, but a rollout feeds {updates} "
            "updates. Use --ppo_epochs 1 and a minibatch as large as the rollout."
        )
    if loss.needs_trainers_logprobs and old_logprobs is OldLogprobs.SAMPLER:
        raise UsageError(
            f"--loss_mode {config.loss_mode} clips more narrowly than the sampler's log-probs differ from the "
            "trainer's, so they cannot be its old ones. Use --recompute_old_log_prob auto."
        )
    if config.tis_imp_ratio_cap and not sampler_has_logprobs:
        raise UsageError(
            "--tis_imp_ratio_cap needs the sampler's log-probs, and DeepSpeed's rollout records none. Leave it out."
        )
    tis_cap = config.tis_cap if sampler_has_logprobs else 0.0
    sizes = config.minibatch_size(batch_ranks), updates
    return Algorithm(advantage, loss, settings, aggregation, kl_in_loss, estimator, old_logprobs, tis_cap, *sizes)


def announce(config: RlhfConfig, algorithm: Algorithm) -> None:
    """The algorithm's lines of the plan."""
    loss, advantage = algorithm.loss, algorithm.advantage
    settings = "".join(f", {name} {getattr(algorithm.settings, name):g}" for name in loss.reads)
    say("objective", f"{config.advantage} advantages, {config.loss_mode} loss, {algorithm.aggregation}{settings}")
    place = "loss" if algorithm.kl_in_loss else "reward"
    say("KL", f"{config.first_kl_coef:g} x {algorithm.kl_estimator} in the {place}" if config.first_kl_coef else "none")
    say("ratio", algorithm.old_logprobs.value)

    unread = [field.name for field in fields(Settings) if field.name not in loss.reads]
    say_idle(config, dict.fromkeys(unread, f"--loss_mode {config.loss_mode} does not use it"))
    unread = [name for name in ("gamma", "gae_lambda") if name not in advantage.reads]
    if not advantage.needs_critic:
        unread += ["value_clip", *(field.name for field in fields(config) if field.name.startswith("critic_"))]
        if config.critic_model_name_or_path == config.reward_path and not config.reward_model_name_or_path:
            unread.remove("critic_model_name_or_path")
    say_idle(config, dict.fromkeys(unread, f"--advantage {config.advantage} does not use it"))
    tis_flags = "tis_imp_ratio_cap", "tis_mode", "tis_imp_ratio_floor"
    if config.tis_cap and not algorithm.tis_cap:
        say("weights", "no importance sampling, since DeepSpeed's rollout records no log-probs")
        say_idle(config, dict.fromkeys(tis_flags, "importance sampling is off"))
    elif algorithm.old_logprobs is OldLogprobs.SAMPLER and config.tis_cap >= 1:
        say_idle(config, dict.fromkeys(tis_flags, "the old log-probs are the sampler's, so every weight is 1"))


def _look_up(table: Mapping[str, Entry], flag: str, name: str) -> Entry:
    if name not in table:
        raise UsageError(f"There is no --{flag} {name}. Choose one of {', '.join(table)}.")
    return table[name]
