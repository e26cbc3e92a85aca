"""Trained models, loaded whole and frozen for the tools that use them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tercet.config.rlhf import RlhfConfig
from tercet.config.tools import ToolConfig
from tercet.data.layouts import Example
from tercet.data.template import Template
from tercet.models.export import stop_tokens
from tercet.models.loading import Checkpoint, load_classifier, load_policy, load_scorer
from tercet.models.memory import MAX_BUDGET, choose_dtype
from tercet.models.probe import choose_path
from tercet.rollout.engine import Frozen
from tercet.rollout.sampling import Sampling
from tercet.runtime import ranks
from tercet.stages.rlhf.actor import Actor
from tercet.stages.rlhf.inputs import idle_model_flags
from tercet.stages.rlhf.reward_model import RewardModel, decoder_reward_model, label_index


def start(config: ToolConfig) -> RlhfConfig:
    """Claims the device, and gives the tool's flags as step 3's, with the dtype and the token budget chosen."""
    ranks.start()
    step = config.as_step()
    budget = step.max_tokens_per_micro_batch or MAX_BUDGET[ranks.device().type]
    return replace(step, dtype=choose_dtype(step, None), max_tokens_per_micro_batch=budget)  # type: ignore[arg-type]


def idle_notes(step: RlhfConfig, models: list[Checkpoint], reward: Checkpoint | None) -> Iterator[tuple[str, str]]:
    """A line on each flag that was given and that these models have no use for."""
    idle = idle_model_flags(models, reward)
    if not models and reward and not reward.is_decoder_scorer:
        reason = "this classifier reads the last user turn and the answer as a text pair"
        idle |= dict.fromkeys(("prompt_format", "system_prompt", "chat_template_kwargs"), reason)
    return (("no effect", f"--{flag}: {idle[flag]}") for flag in filter(step.is_set, idle))


def frozen_actor(checkpoint: Checkpoint, template: Template, step: RlhfConfig) -> Actor[Frozen]:
    """On Tercet's decoder, or on DeepSpeed's rollout if the model fails the parity probe."""
    assert step.max_answer_seq_len and step.max_tokens_per_micro_batch
    policy = load_policy(checkpoint, step.dtype, step.temperature).requires_grad_(False).eval()
    choose_path(policy)
    engine = Frozen(policy)
    engine.use_decoder()
    sampling = Sampling(step.max_answer_seq_len, stop_tokens(policy, template), step.top_k, step.top_p)
    return Actor(engine, template, sampling, step.max_tokens_per_micro_batch)


def frozen_reward_model(checkpoint: Checkpoint, step: RlhfConfig, examples: Sequence[Example]) -> RewardModel:
    label, budget = label_index(checkpoint, step.reward_label), step.max_tokens_per_micro_batch
    assert budget
    if not checkpoint.is_decoder_scorer:
        return RewardModel(load_classifier(checkpoint, step.dtype, label), None, budget)
    scorer = load_scorer(checkpoint, step.dtype, label=label).requires_grad_(False).eval()
    choose_path(scorer)
    return decoder_reward_model(scorer, checkpoint, step, examples, budget)
