"""The four models of PPO: where each comes from, and how it is started and saved."""

import copy
from dataclasses import dataclass, replace
from enum import IntEnum

from deepspeed import DeepSpeedEngine

from tercet.config.errors import UsageError
from tercet.config.rlhf import OldLogprobs, RlhfConfig
from tercet.data.order import batches
from tercet.data.template import Template
from tercet.data.tokens import Encoder, Question
from tercet.models.export import export, stop_tokens
from tercet.models.loading import Checkpoint, give_pad_token, load_policy, load_scorer, open_checkpoint
from tercet.models.packed import Policy
from tercet.rollout.engine import HybridEngine
from tercet.rollout.sampling import Sampling
from tercet.runtime import ranks
from tercet.runtime.log import say
from tercet.stages.common.run import Run, freeze, template_of
from tercet.stages.rlhf.actor import Actor
from tercet.stages.rlhf.rewards import RewardModel

# Answers of the first policy from which the scores' mean and spread are taken.
CALIBRATION_ANSWERS = 32
MAX_DEFAULT_WARMUP = 20


class Stream(IntEnum):
    """Keeps the uses of one seed apart."""

    CALIBRATION, EVALUATION, ROLLOUT, SHUFFLE = range(1, 5)


@dataclass(frozen=True)
class Checkpoints:
    actor: Checkpoint
    reward: Checkpoint
    critic: Checkpoint


@dataclass(frozen=True)
class Roles:
    config: RlhfConfig
    actor: Actor
    reference: Policy | None
    reward: RewardModel
    critic: DeepSpeedEngine
    critic_template: Template
    old_logprobs: OldLogprobs
    critic_warmup: int


def open_checkpoints(config: RlhfConfig) -> Checkpoints:
    actor, reward = open_checkpoint(config.actor_model_name_or_path), open_checkpoint(config.reward_path)
    actor.require_language_model()
    if not reward.has_score_head:
        raise UsageError(f"{reward.path} is no reward model: it has no score head. Give step 2's output.")
    reward.require_scorer()
    path = config.critic_model_name_or_path
    if path and path != reward.path:
        critic = open_checkpoint(path)
    else:
        critic = reward if path or reward.has_vocabulary_of(actor) else actor
    if critic is not reward:
        critic.require_scorer()
    if not critic.has_vocabulary_of(actor):
        raise UsageError(
            f"The critic {critic.path} has another vocabulary than the actor, whose tokens it must read. "
            "Leave --critic_model_name_or_path out, and name the reward model with --reward_model_name_or_path."
        )
    return Checkpoints(actor, reward, critic)


def start_roles(run: Run[RlhfConfig], checkpoints: Checkpoints, questions: list[Question], rollouts: int) -> Roles:
    config = run.config
    warmup = config.critic_warmup_steps
    if warmup is None:
        warmup = 0 if checkpoints.critic.has_score_head else min(rollouts // 10, MAX_DEFAULT_WARMUP)
    if warmup >= rollouts:
        raise UsageError(f"--critic_warmup_steps {warmup} leaves the actor none of the {rollouts} rollouts. Lower it.")
    updates = config.updates_per_rollout(ranks.count())

    actor = _start_actor(run, checkpoints.actor, (rollouts - warmup) * updates)
    old_logprobs = config.old_logprobs(ranks.count(), sampler_has_logprobs=actor.engine.fast)
    say("ratio", old_logprobs.value)
    reference = None
    if config.kl_coef:
        reference = load_policy(checkpoints.actor, config.dtype, config.temperature)
        freeze("reference", reference)
    reward = _start_reward(run, checkpoints.reward, actor, questions)
    critic, critic_template = _start_critic(run, checkpoints, reward, rollouts * updates)
    if warmup:
        say("warm-up", f"the first {warmup} rollouts train the critic alone")
    return Roles(config, actor, reference, reward, critic, critic_template, old_logprobs, warmup)


def save_roles(run: Run[RlhfConfig], roles: Roles) -> None:
    critic = roles.critic.module
    manifest = replace(run.manifest, reward_mean=roles.reward.mean, reward_std=roles.reward.std)
    export(roles.actor.engine.module, run.template, manifest, run.folder / "actor")
    of_critic = replace(manifest, reward_mean=critic.offset, reward_std=1.0)
    export(critic, roles.critic_template, of_critic, run.folder / "critic")
    if ranks.is_main():
        manifest.write(run.folder)


def _start_actor(run: Run[RlhfConfig], checkpoint: Checkpoint, updates: int) -> Actor:
    config = run.config
    policy = load_policy(checkpoint, config.dtype, config.temperature)
    engine = run.train("actor", policy, config.optimization("actor"), updates, HybridEngine)
    if config.rollout_backend != "deepspeed" and not engine.use_decoder() and config.rollout_backend == "fast":
        raise UsageError(f"{checkpoint.path} fails the parity probe of --rollout_backend fast. Use auto or deepspeed.")
    say("rollout", "Tercet's decoder" if engine.fast else "DeepSpeed's HybridEngineRollout")
    assert config.max_answer_seq_len
    sampling = Sampling(config.max_answer_seq_len, stop_tokens(policy, run.template), config.top_k, config.top_p)
    return Actor(engine, run.template, sampling, run.budget)


def _start_reward(run: Run[RlhfConfig], checkpoint: Checkpoint, actor: Actor, questions: list[Question]) -> RewardModel:
    config = run.config
    scorer = load_scorer(checkpoint, config.dtype)
    freeze("reward", scorer)
    # The reward model reads text as it was trained to, whatever the actor's format is.
    own_format = replace(config, prompt_format="auto", chat_template_kwargs=None) if checkpoint.manifest else config
    template = template_of(checkpoint, own_format, run.selection.train)
    reward = RewardModel(scorer, Encoder(template, checkpoint.context), run.budget)
    (indices,) = batches(len(questions), CALIBRATION_ANSWERS, config.seed, CALIBRATION_ANSWERS)
    first_answers = actor.answer([questions[index] for index in indices], [config.seed, Stream.CALIBRATION])
    reward = reward.calibrated(first_answers.examples)
    say("scores", f"standardised by the first policy's mean {reward.mean:.3g} and spread {reward.std:.3g}")
    return reward


def _start_critic(
    run: Run[RlhfConfig], checkpoints: Checkpoints, reward: RewardModel, updates: int
) -> tuple[DeepSpeedEngine, Template]:
    config, checkpoint = run.config, checkpoints.critic
    scorer = load_scorer(checkpoint, config.dtype, new_head="zero")
    if checkpoint is checkpoints.reward:
        scorer.standardise(reward.mean, reward.std)
    elif checkpoint.has_score_head and checkpoint.manifest:
        scorer.standardise(checkpoint.manifest.reward_mean or 0.0, checkpoint.manifest.reward_std or 1.0)
    # It reads the actor's tokens, so it is saved with the actor's tokenizer.
    template = replace(run.template, tokenizer=copy.deepcopy(run.template.tokenizer))
    vocabulary = checkpoints.actor.config.get_text_config().vocab_size
    give_pad_token(scorer, template.tokenizer, template.last_tokens, vocabulary)
    return run.train("critic", scorer, config.optimization("critic"), updates, DeepSpeedEngine), template
