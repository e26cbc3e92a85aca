"""The models of step 3: how each is started and saved."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum

from deepspeed import DeepSpeedEngine

from tercet.config.errors import UsageError
from tercet.config.rlhf import RlhfConfig
from tercet.data.order import batches
from tercet.data.packing import Row
from tercet.data.text import blocks
from tercet.data.tokens import Question
from tercet.models.export import export, stop_tokens
from tercet.models.loading import Checkpoint, give_pad_token, load_policy, load_scorer
from tercet.models.packed import Policy
from tercet.rollout.engine import HybridEngine
from tercet.rollout.sampling import Sampling
from tercet.runtime import ranks
from tercet.runtime.log import say
from tercet.runtime.manifest import withdraw_manifest
from tercet.stages.common.run import Run, freeze
from tercet.stages.rlhf.actor import Actor
from tercet.stages.rlhf.algorithm import Algorithm, announce, resolve
from tercet.stages.rlhf.critic import Critic
from tercet.stages.rlhf.ema import Ema
from tercet.stages.rlhf.functions import RewardFunction
from tercet.stages.rlhf.inputs import Inputs
from tercet.stages.rlhf.reward_model import start_reward_model
from tercet.stages.rlhf.rewards import Rewards

# Answers of the first policy from which a reward model's mean and spread are taken.
CALIBRATION_ANSWERS = 32
MAX_DEFAULT_WARMUP = 20


class Stream(IntEnum):
    """Keeps the uses of one seed apart."""

    CALIBRATION, EVALUATION, ROLLOUT, SHUFFLE = range(1, 5)


@dataclass(frozen=True)
class Roles:
    config: RlhfConfig
    algorithm: Algorithm
    actor: Actor
    reference: Policy | None
    rewards: Rewards
    judge: RewardFunction | None
    critic: Critic | None
    critic_warmup: int
    ema: Ema | None
    plain_text: Iterator[Row] | None


def start_roles(run: Run[RlhfConfig], inputs: Inputs, questions: list[Question], rollouts: int) -> Roles:
    config = run.config
    warmup, updates = _critic_warmup(config, inputs.critic, rollouts), config.updates_per_rollout(ranks.count())
    actor = _start_actor(run, inputs.actor, (rollouts - warmup) * updates)
    algorithm = resolve(config, sampler_has_logprobs=actor.engine.fast)
    announce(config, algorithm)

    reference = None
    if config.first_kl_coef:
        reference = load_policy(inputs.actor, config.dtype, config.temperature)
        freeze("reference", reference)
    rewards = Rewards(config, start_reward_model(run, inputs.reward) if inputs.reward else None, inputs.functions)
    if rewards.model:
        (indices,) = batches(len(questions), CALIBRATION_ANSWERS, config.seed, CALIBRATION_ANSWERS)
        first = actor.answer([questions[index] for index in indices], [config.seed, Stream.CALIBRATION])
        rewards.model.calibrate(first.examples)
    critic = _start_critic(run, inputs, inputs.critic, rewards, rollouts * updates) if inputs.critic else None

    ema = Ema(actor.engine.module, config.ema_decay) if config.enable_ema and ranks.is_main() else None
    assert config.max_prompt_seq_len
    length = config.max_prompt_seq_len + actor.sampling.max_tokens
    plain_text = blocks(inputs.plain_text, run.template, length, config.seed) if inputs.plain_text else None
    return Roles(config, algorithm, actor, reference, rewards, inputs.judge, critic, warmup, ema, plain_text)


def save_roles(run: Run[RlhfConfig], roles: Roles) -> None:
    manifest, policy = run.manifest, roles.actor.engine.module
    if model := roles.rewards.model:
        manifest = replace(manifest, reward_mean=model.mean, reward_std=model.std)
    if ranks.is_main():
        withdraw_manifest(run.folder)
    export(policy, run.template, manifest, run.folder / "actor")
    if roles.ema:
        roles.ema.overwrite_model()
        export(policy, run.template, manifest, run.folder / "actor_ema")
    if roles.critic:
        scorer = roles.critic.engine.module
        of_critic = replace(manifest, reward_mean=scorer.offset, reward_std=1.0)
        export(scorer, roles.critic.template, of_critic, run.folder / "critic")
    if ranks.is_main():
        manifest.write(run.folder)


def _critic_warmup(config: RlhfConfig, critic: Checkpoint | None, rollouts: int) -> int:
    if critic is None:
        return 0
    warmup = config.critic_warmup_steps
    if warmup is None:
        warmup = 0 if critic.has_score_head else min(rollouts // 10, MAX_DEFAULT_WARMUP)
    if warmup >= rollouts:
        raise UsageError(f"--critic_warmup_steps {warmup} leaves the actor none of the {rollouts} rollouts. Lower it.")
    if warmup:
        say("warm-up", f"the critic trains alone up to rollout {warmup}")
    return warmup


def _start_actor(run: Run[RlhfConfig], checkpoint: Checkpoint, updates: int) -> Actor:
    config = run.config
    policy = load_policy(checkpoint, config.dtype, config.temperature)
    engine = run.train("actor", policy, config.optimization("actor"), updates, HybridEngine)
    if config.rollout_backend != "deepspeed" and not engine.use_decoder() and config.rollout_backend == "fast":
        raise UsageError(f"{checkpoint.path} fails the parity probe of --rollout_backend fast. Use auto or deepspeed.")
    graph = ", as a CUDA graph" if engine.captured else ", which this model keeps out of a CUDA graph"
    decoder = "Tercet's decoder" + (graph if ranks.device().type == "cuda" else "")
    say("rollout", decoder if engine.fast else "DeepSpeed's HybridEngineRollout")
    assert config.max_answer_seq_len
    sampling = Sampling(config.max_answer_seq_len, stop_tokens(policy, run.template), config.top_k, config.top_p)
    return Actor(engine, run.template, sampling, run.budget)


def _start_critic(
    run: Run[RlhfConfig], inputs: Inputs, checkpoint: Checkpoint, rewards: Rewards, updates: int
) -> Critic:
    config = run.config
    scorer = load_scorer(checkpoint, config.dtype, new_head="zero")
    if rewards.model and checkpoint is inputs.reward:
        scorer.standardise(rewards.model.mean, rewards.model.std, rewards.weights[0])
    elif checkpoint.has_score_head and checkpoint.manifest:
        scorer.standardise(checkpoint.manifest.reward_mean or 0.0, checkpoint.manifest.reward_std or 1.0)
    # It reads the actor's tokens, so it is saved with the actor's tokenizer.
    template = replace(run.template, tokenizer=copy.deepcopy(run.template.tokenizer))
    give_pad_token(scorer, template.tokenizer, template.last_tokens, inputs.actor.config.get_text_config().vocab_size)
    engine = run.train("critic", scorer, config.optimization("critic"), updates, DeepSpeedEngine)
    return Critic(engine, template, config.value_clip, run.budget)
