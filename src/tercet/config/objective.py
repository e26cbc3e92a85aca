"""The flags of step 3 that say what is optimised: rewards, advantages, losses and the KL."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tercet.config.base import StepConfig
from tercet.config.errors import UsageError

LEARNED_REWARD_KL_COEF = 0.05


def reward_path_in(flags: Mapping[str, Any]) -> str | None:
    """Without a reward model or function, the critic's checkpoint gives the reward too, as in DeepSpeed-Chat."""
    critic = None if flags.get("reward_fn") else flags.get("critic_model_name_or_path")
    return flags.get("reward_model_name_or_path") or critic


@dataclass(frozen=True, kw_only=True)
class ObjectiveConfig(StepConfig):
    reward_model_name_or_path: str | None = None
    """Step 2's output, or any sequence classifier. Unset, the critic's path, unless --reward_fn is given."""
    critic_model_name_or_path: str | None = None
    """Unset, the reward model if it has the actor's vocabulary, else the actor with a zero head."""
    reward_label: str | None = None
    """The label whose logit is the score, for a classifier that has several."""
    add_eot_token: bool = False
    """The reward model is DeepSpeed-Chat's, and was trained with this flag: it reads <|endoftext|> as one token."""
    num_padding_at_beginning: int | None = None
    """As that model was trained. With 0, one whose end token is <|endoftext|> is read before that token."""
    reward_fn: tuple[str, ...] = ()
    """Reward functions: FILE.py:NAME, or the built-in `numeric` or `math_verify`."""
    reward_weights: tuple[float, ...] = ()
    """One weight per part of the reward: the reward model's first, then each function's. Unset, all are 1."""
    reward_clip: float | None = None
    """Limits the weighted sum to plus or minus this."""
    missing_eos_penalty: float = 0.0
    """Subtracted from the score of an answer that the length limit cut."""
    length_penalty: float = 0.0
    """Subtracted from the score of an answer as long as the limit, and in proportion from a shorter one's."""
    eval_reward_fn: str | None = None
    """A second opinion on held-out answers, logged as eval/judge and never trained on."""

    advantage: str = "gae"
    """gae, grpo, dr_grpo, rloo or reinforce_pp. Only gae loads a critic."""
    gamma: float = 1.0
    """The discount per token."""
    gae_lambda: float = 0.95
    """GAE's lambda."""
    value_clip: float = 0.2
    """How far a value may move from its old one and still be pulled further."""

    loss_mode: str = "vanilla"
    """vanilla, gspo, gpg, clip_cov, kl_cov, geo_mean or cispo."""
    loss_agg_mode: str | None = None
    """token-mean, seq-mean-token-sum, seq-mean-token-mean or seq-mean-token-sum-norm. Unset, the loss's own."""
    clip_ratio_low: float | None = None
    """The ratio is clipped below at 1 minus this. Unset, the loss's own: 0.2 for vanilla."""
    clip_ratio_high: float | None = None
    """The ratio is clipped above at 1 plus this. Unset, the loss's own: 0.2 for vanilla."""
    dual_clip: float = 3.0
    """Where the advantage is negative, vanilla counts the ratio up to this."""
    cov_share: float = 2e-4
    """The share of a minibatch's tokens that clip_cov and kl_cov mark."""
    clip_cov_low: float = 1.0
    """clip_cov draws from the tokens whose covariance is above this."""
    clip_cov_high: float = 5.0
    """clip_cov draws from the tokens whose covariance is below this."""
    kl_cov_coef: float = 0.1
    """kl_cov's price on the absolute log-ratio of a marked token."""
    entropy_coef: float = 0.0
    """The weight of an entropy bonus."""

    tis_imp_ratio_cap: float | None = None
    """Caps the importance weights that correct for the sampler's arithmetic; 0 turns them off. Unset, 2."""
    tis_mode: Literal["token", "sequence", "mask"] = "token"
    """One weight per token or per sequence; or mask, which zeroes a token's weight outside the floor and the cap."""
    tis_imp_ratio_floor: float = 0.5
    """The lower end of the band of --tis_mode mask."""

    kl_coef: float | None = None
    """The price of a nat of KL to the reference; 0 loads no reference. Unset, 0.05 with a reward model, else 0."""
    kl_in: Literal["auto", "reward", "loss"] = "auto"
    """Where the KL term goes. auto is the loss for grpo, dr_grpo and rloo, else the reward."""
    kl_estimator: Literal["auto", "k1", "k2", "k3"] = "auto"
    """auto is k1 in the reward and k3 in the loss."""
    adaptive_kl_target: float | None = None
    """Steers --kl_coef toward this KL to the reference, in nats per answer."""
    adaptive_kl_horizon: int = 10_000
    """Over this many answers, the price moves by about a fifth at most."""
    target_kl: float | None = None
    """Ends a rollout's updates once the KL to its old policy passes this, in nats per token."""

    unsupervised_dataset_name: str | None = None
    """Plain text, whose language-model loss is added to each update of the actor: a file or a hub name."""
    unsupervised_dataset_config_name: str | None = None
    """That data set's configuration on the hub."""
    unsup_coef: float = 0.05
    """The weight of that loss."""

    def __post_init__(self) -> None:
        super().__post_init__()
        parts = bool(self.reward_path) + len(self.reward_fn)
        if not parts:
            raise UsageError(
                "Step 3 needs a reward model or function. Give --reward_model_name_or_path or --reward_fn."
            )
        if self.reward_weights and len(self.reward_weights) != parts:
            raise UsageError(
                f"--reward_weights has {len(self.reward_weights)} weights for {parts} parts. "
                "Give one for the reward model, if there is one, and then one for each function."
            )
        if not all(map(math.isfinite, self.reward_weights)) or (self.reward_weights and not any(self.reward_weights)):
            raise UsageError("--reward_weights leaves no reward. Give finite numbers that are not all 0.")
        self.require_positive("reward_clip", "value_clip", "adaptive_kl_target", "adaptive_kl_horizon", "target_kl")
        self.require_between(0, 1, "gamma", "gae_lambda", "clip_ratio_low", "cov_share")
        self.require_between(1, math.inf, "dual_clip")
        self.require_between(self.clip_cov_low, math.inf, "clip_cov_high")
        self.require_between(0, math.inf, "missing_eos_penalty", "length_penalty", "clip_ratio_high", "kl_cov_coef")
        self.require_between(0, math.inf, "entropy_coef", "tis_imp_ratio_cap", "kl_coef", "unsup_coef")
        self.require_between(0, math.inf, "num_padding_at_beginning")
        if self.tis_mode == "mask" and self.tis_cap and not self.tis_imp_ratio_floor < 1 < self.tis_cap:
            raise UsageError(
                f"--tis_mode mask would zero nearly every token: its band, {self.tis_imp_ratio_floor} to "
                f"{self.tis_cap}, leaves out 1. Give a --tis_imp_ratio_floor below 1 and a --tis_imp_ratio_cap above."
            )
        if self.adaptive_kl_target and not self.first_kl_coef:
            raise UsageError("--adaptive_kl_target multiplies --kl_coef, which is 0. Give a --kl_coef to start from.")

    @property
    def reward_path(self) -> str | None:
        return reward_path_in(vars(self))

    @property
    def first_kl_coef(self) -> float:
        if self.kl_coef is None:
            return LEARNED_REWARD_KL_COEF if self.reward_path else 0.0
        return self.kl_coef

    @property
    def tis_cap(self) -> float:
        return 2.0 if self.tis_imp_ratio_cap is None else self.tis_imp_ratio_cap

    @property
    def other_inputs(self) -> list[str]:
        functions = [name.rpartition(":")[0] for name in self.reward_fn]
        return [path for path in (*super().other_inputs, *functions, self.unsupervised_dataset_name) if path]

    def idle_flags(self, ranks: int) -> dict[str, str]:
        idle = super().idle_flags(ranks)
        for applies, reason, flags in (
            (not self.first_kl_coef, "there is no KL term", "kl_in kl_estimator"),
            (not self.adaptive_kl_target, "--adaptive_kl_target is not given", "adaptive_kl_horizon"),
            (self.tis_mode != "mask", "only --tis_mode mask has a floor", "tis_imp_ratio_floor"),
            (not self.tis_cap, "importance sampling is off", "tis_mode tis_imp_ratio_floor"),
            (
                not self.unsupervised_dataset_name,
                "there is no plain text",
                "unsup_coef unsupervised_dataset_config_name",
            ),
            (not self.unsup_coef, "--unsup_coef is 0", "unsupervised_dataset_name"),
        ):
            idle |= dict.fromkeys(flags.split() if applies else (), reason)
        return idle
