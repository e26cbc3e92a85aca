"""The models of step 3: how each is started and saved."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
from deepspeed import DeepSpeedEngine

from tercet.config.errors import UsageError
from tercet.config.rlhf import RlhfConfig
from tercet.data.order import batches
from tercet.data.packing import Row
from tercet.data.text import blocks
from tercet.data.tokens import Question
from tercet.models.export import export, stop_tokens
from tercet.models.loading import Checkpoint, give_pad_token, load_policy, load_scorer
from tercet.models.packed import Reader
from tercet.rollout.engine import HybridEngine
from tercet.rollout.sampling import Sampling
from tercet.runtime import ranks
from tercet.runtime.ema import Ema
from tercet.runtime.log import say
from tercet.runtime.manifest import withdraw_manifest
from tercet.stages.common.run import Run, say_idle
from tercet.stages.rlhf.actor import Actor
from tercet.stages.rlhf.algorithm import Algorithm, announce, resolve
from tercet.stages.rlhf.critic import Critic
from tercet.stages.rlhf.functions import RewardFunction
from tercet.stages.rlhf.inputs import Inputs
from tercet.stages.rlhf.reward_model import start_reward_model
from tercet.stages.rlhf.rewards import Rewards

# A reward model's mean and spread are taken from this share of the run's answers, within these bounds. An error in the
# spread changes the KL's price in proportion, and with 32 answers it is about an eighth.
CALIBRATION_SHARE, CALIBRATION_ANSWERS = 1 / 16, (32, 512)
MAX_DEFAULT_WARMUP = 20


class Stream(IntEnum):
    """Keeps the uses of one seed apart."""

    CALIBRATION, EVALUATION, ROLLOUT, SHUFFLE = range(1, 5)


@dataclass(frozen=True)
class Roles:
    config: RlhfConfig
    algorithm: Algorithm
    actor: Actor
    reference: Reader | None
    rewards: Rewards
    judge: RewardFunction | None
    critic: Critic | None
    critic_warmup: int
    ema: Ema | None
    plain_text: Iterator[Row] | None

    @property
    def engines(self) -> dict[str, DeepSpeedEngine]:
        return {"actor": self.actor.engine} | ({"critic": self.critic.engine} if self.critic else {})


def plan_roles(run: Run[RlhfConfig], inputs: Inputs, rollouts: int) -> None:
    """The lines of the plan, and the checks, that need no weights. It settles the critic's warm-up."""
    config, roles = run.config, run.roles
    announce(config, resolve(config, run.start.batch_ranks, config.rollout_backend != "deepspeed"))
    for name in ("reference", "reward"):
        if name not in roles or roles[name].stage(config) != 3:
            say_idle(config, {f"offload_{name}_model": f"this run has no {name} model of its own that ZeRO-3 can hold"})
    warmup = config.critic_warmup_steps if inputs.critic else 0
    if warmup is None and inputs.critic:
        warmup = 0 if inputs.critic.has_score_head else min(rollouts // 10, MAX_DEFAULT_WARMUP)
    if (warmup := run.start.values.setdefault("critic_warmup", warmup)) >= rollouts:
        raise UsageError(f"--critic_warmup_steps {warmup} leaves the actor none of the {rollouts} rollouts. Lower it.")
    if warmup:
        say("warm-up", f"the critic trains alone up to rollout {warmup}")


def start_roles(run: Run[RlhfConfig], inputs: Inputs, questions: Sequence[Question], rollouts: int) -> Roles:
    config, values = run.config, run.start.values
    warmup, updates = values["critic_warmup"], config.updates_per_rollout(run.start.batch_ranks)
    actor = _start_actor(run, inputs.actor, (rollouts - warmup) * updates)
    algorithm = resolve(config, run.start.batch_ranks, sampler_has_logprobs=actor.engine.fast)
    if config.rollout_backend == "auto" and not actor.engine.fast:
        announce(config, algorithm)
    reference = run.reference(actor.engine.module) if config.first_kl_coef else None
    critic = _start_critic(run, inputs, inputs.critic, rollouts * updates) if inputs.critic else None

    model = start_reward_model(run, inputs.reward, critic.engine.module if critic else None) if inputs.reward else None
    rewards = Rewards(config, model, inputs.functions)
    if model:
        if "reward_mean" not in values:
            count = int(np.clip(CALIBRATION_SHARE * rollouts * run.start.global_batch[0], *CALIBRATION_ANSWERS))
            (indices,) = batches(len(questions), count, config.seed, count)
            model.calibrate(actor.answer([questions[n] for n in indices], [config.seed, Stream.CALIBRATION]).examples)
        model.mean, model.std = values.setdefault("reward_mean", model.mean), values.setdefault("reward_std", model.std)
        say("scores", f"standardised by the first policy's mean {model.mean:.3g} and spread {model.std:.3g}")
    if critic and model and inputs.critic is inputs.reward:
        critic.standardise(model.mean, model.std, rewards.weights[0])
    elif critic and inputs.critic and inputs.critic.has_score_head and (earlier := inputs.critic.manifest):
        critic.standardise(earlier.reward_mean or 0.0, earlier.reward_std or 1.0)

    ema = Ema(actor.engine.module, config.ema_decay) if config.enable_ema else None
    plain_text = _plain_text(run, inputs.plain_text) if inputs.plain_text else None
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


def _plain_text(run: Run[RlhfConfig], texts: Sequence[str]) -> Iterator[Row]:
    values, config = run.start.values, run.config
    taken = values.get("plain_text_blocks", 0)
    stream = itertools.islice(blocks(texts, run.template, config.longest_row, config.seed), taken, None)
    for count, block in enumerate(stream, taken + 1):
        values["plain_text_blocks"] = count
        yield block


def _start_actor(run: Run[RlhfConfig], checkpoint: Checkpoint, updates: int) -> Actor:
    config = run.config
    with run.loading("actor"):
        policy = load_policy(checkpoint, config.dtype, config.temperature)
    engine = run.train("actor", policy, updates, HybridEngine)
    if config.rollout_backend == "fast" and not engine.use_decoder():
        raise UsageError(f"{checkpoint.path} fails the parity probe of --rollout_backend fast. Use auto or deepspeed.")
    if config.rollout_backend == "auto" and run.can_gather("actor"):
        engine.use_decoder()
    graph = ", as a CUDA graph" if engine.captured else ", which this model keeps out of a CUDA graph"
    decoder = "Tercet's decoder" + (graph if ranks.device().type == "cuda" else "")
    say("rollout", decoder if engine.fast else "DeepSpeed's HybridEngineRollout")
    assert config.max_answer_seq_len
    sampling = Sampling(config.max_answer_seq_len, stop_tokens(policy, run.template), config.top_k, config.top_p)
    return Actor(engine, run.template, sampling, run.budget)


def _start_critic(run: Run[RlhfConfig], inputs: Inputs, checkpoint: Checkpoint, updates: int) -> Critic:
    # It reads the actor's tokens, so it is saved with the actor's tokenizer.
    template = replace(run.template, tokenizer=copy.deepcopy(run.template.tokenizer))
    with run.loading("critic"):
        scorer = load_scorer(checkpoint, run.config.dtype)
        give_pad_token(
            scorer, template.tokenizer, template.last_tokens, inputs.actor.config.get_text_config().vocab_size
        )
    return Critic(run.train("critic", scorer, updates, DeepSpeedEngine), template, run.config.value_clip, run.budget)
