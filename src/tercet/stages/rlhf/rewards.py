"""From answers to scores: standardise what is learned, weight and add the parts, clip, subtract penalties."""

from dataclasses import dataclass

import torch

from tercet.config.rlhf import RlhfConfig
from tercet.runtime.log import Metrics
from tercet.stages.rlhf.actor import Rollout
from tercet.stages.rlhf.functions import RewardFunction
from tercet.stages.rlhf.reward_model import RewardModel


@dataclass(frozen=True)
class Scores:
    raw: torch.Tensor
    """[rows]: the weighted sum of the parts as they come."""
    shaped: torch.Tensor
    """[rows]: what is trained on, before the KL term."""
    metrics: Metrics


@dataclass(frozen=True)
class Rewards:
    config: RlhfConfig
    model: RewardModel | None
    functions: list[RewardFunction]

    @property
    def weights(self) -> tuple[float, ...]:
        return self.config.reward_weights or (1.0,) * (bool(self.model) + len(self.functions))

    def score(self, rollout: Rollout) -> Scores:
        config, model = self.config, self.model
        parts = [(f.name.rpartition(":")[2], f.score(rollout.examples)) for f in self.functions]
        if model:
            parts.insert(0, ("model", model.score(rollout.examples)))
        raw = torch.stack([scores for _, scores in parts], 1)
        standardised, weights = raw.clone(), raw.new_tensor(self.weights)
        if model:
            standardised[:, 0] = (raw[:, 0] - model.mean) / model.std

        shaped = (standardised * weights).sum(1)
        if config.reward_clip:
            shaped = shaped.clamp(-config.reward_clip, config.reward_clip)
        assert config.max_answer_seq_len
        shaped = shaped - config.missing_eos_penalty * ~rollout.finished
        shaped = shaped - config.length_penalty * rollout.mask.sum(1) / config.max_answer_seq_len

        metrics: Metrics = {}
        for name, scores in parts if len(parts) > 1 else ():
            key = f"reward/part_{name}"
            metrics[f"{key}_{len(metrics) + 1}" if key in metrics else key] = scores.mean()
        if model and model.cut_inputs:
            metrics["reward/cut_inputs"] = model.cut_inputs
        return Scores((raw * weights).sum(1), shaped, metrics)
