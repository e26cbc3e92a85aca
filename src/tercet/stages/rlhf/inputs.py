"""What step 3 starts from, opened and checked before any weights load."""

from collections.abc import Sequence
from dataclasses import dataclass

from tercet.config.errors import UsageError
from tercet.config.rlhf import RlhfConfig
from tercet.data.splits import cache_of
from tercet.data.text import read_texts
from tercet.data.tokens import Question
from tercet.models.loading import Checkpoint, open_checkpoint
from tercet.models.memory import Role
from tercet.runtime import ranks
from tercet.runtime.log import say
from tercet.stages.rlhf.algorithm import resolve
from tercet.stages.rlhf.functions import RewardFunction, load_function
from tercet.stages.rlhf.reward_model import label_index


@dataclass(frozen=True)
class Inputs:
    actor: Checkpoint
    reward: Checkpoint | None
    critic: Checkpoint | None
    functions: list[RewardFunction]
    judge: RewardFunction | None
    plain_text: Sequence[str]

    @property
    def context(self) -> int:
        """Of the models that read the actor's tokens."""
        return min(self.actor.context, (self.critic or self.actor).context)

    def roles(self, config: RlhfConfig) -> list[Role]:
        """The models to load. Under LoRA, a trained one's backbone also serves its frozen twin."""
        roles = [Role("actor", self.actor, "actor_")]
        if config.first_kl_coef and not config.actor_lora_dim:
            roles.append(Role("reference", self.actor, "actor_", False, offloaded=config.offload_reference_model))
        if self.critic:
            roles.append(Role("critic", self.critic, "critic_", is_scorer=True))
        if self.reward and not (self.critic is self.reward and config.critic_lora_dim):
            prefix = "critic_" if self.critic else "actor_"
            roles.append(Role("reward", self.reward, prefix, False, True, config.offload_reward_model))
        return roles

    def check_rows(self, questions: Sequence[Question], held_out: Sequence[Question]) -> None:
        for function in self.functions:
            function.check_rows(question.example for side in (questions, held_out) for question in side)
        if self.judge:
            self.judge.check_rows(question.example for question in held_out)


def open_inputs(config: RlhfConfig) -> Inputs:
    algorithm = resolve(config, ranks.count(), sampler_has_logprobs=config.rollout_backend != "deepspeed")
    functions = [load_function(name) for name in config.reward_fn]
    judge = load_function(config.eval_reward_fn) if config.eval_reward_fn else None
    actor = open_checkpoint(config.actor_model_name_or_path)
    actor.require_language_model()
    reward = open_checkpoint(config.reward_path) if config.reward_path else None
    if reward:
        label_index(reward, config.reward_label)
    critic = _open_critic(config.critic_model_name_or_path, actor, reward) if algorithm.advantage.needs_critic else None
    plain_text: Sequence[str] = []
    if (name := config.unsupervised_dataset_name) and config.unsup_coef:
        subset = config.unsupervised_dataset_config_name
        plain_text = read_texts(f"{name}:{subset}" if subset else name, cache_of(config))
        say("text", f"{name}: {len(plain_text):,} texts for the language-model loss, at weight {config.unsup_coef:g}")
    return Inputs(actor, reward, critic, functions, judge, plain_text)


def _open_critic(path: str | None, actor: Checkpoint, reward: Checkpoint | None) -> Checkpoint:
    if path:
        critic = reward if reward and path == reward.path else open_checkpoint(path)
    elif reward and reward.is_decoder_scorer and reward.config.num_labels == 1 and reward.has_vocabulary_of(actor):
        critic = reward
    else:
        critic = actor
    if not critic.has_vocabulary_of(actor):
        raise UsageError(
            f"The critic {critic.path} has another vocabulary than the actor, whose tokens it must read. "
            "Leave --critic_model_name_or_path out, and name the reward model with --reward_model_name_or_path."
        )
    critic.require_scorer()
    return critic
