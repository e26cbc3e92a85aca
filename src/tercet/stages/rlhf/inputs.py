"""What step 3 starts from, opened and checked before any weights load."""

from collections.abc import Sequence
from dataclasses import dataclass

from tercet.config.errors import UsageError
from tercet.config.rlhf import RlhfConfig
from tercet.config.tools import ToolConfig
from tercet.data.splits import cache_of
from tercet.data.text import read_texts
from tercet.data.tokens import Question
from tercet.models.loading import Checkpoint, open_checkpoint
from tercet.models.memory import Role
from tercet.runtime import ranks
from tercet.runtime.log import say
from tercet.stages.common.run import say_idle
from tercet.stages.rlhf.algorithm import resolve
from tercet.stages.rlhf.functions import RewardFunction, load_function
from tercet.stages.rlhf.reward_model import END_MARKER, deepspeed_chat_template, label_index, reads_before_marker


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
    actor = open_model(config.actor_model_name_or_path, config)
    actor.require_language_model()
    reward = open_model(config.reward_path, config) if config.reward_path else None
    if reward:
        label_index(reward, config.reward_label)
    critic = _open_critic(config, actor, reward) if algorithm.advantage.needs_critic else None
    if borrowers := dict.fromkeys(each.path for each in (actor, reward, critic) if each and each.tokenizer_path):
        say("tokenizer", f"{config.tokenizer_name_or_path}, for {' and '.join(borrowers)}")
    if reward and reward.deepspeed_chat_file:
        _say_where_it_reads(config, reward)
    say_idle(config, idle_model_flags([actor, critic], reward))
    plain_text: Sequence[str] = []
    if (name := config.unsupervised_dataset_name) and config.unsup_coef:
        subset = config.unsupervised_dataset_config_name
        plain_text = read_texts(f"{name}:{subset}" if subset else name, cache_of(config))
        say("text", f"{name}: {len(plain_text):,} texts for the language-model loss, at weight {config.unsup_coef:g}")
    return Inputs(actor, reward, critic, functions, judge, plain_text)


def open_model(path: str, config: RlhfConfig | ToolConfig) -> Checkpoint:
    """The models may be of several families, so one that has a tokenizer keeps it."""
    return open_checkpoint(path, config.tokenizer_name_or_path, prefer_own=True)


def idle_model_flags(models: Sequence[Checkpoint | None], reward: Checkpoint | None) -> dict[str, str]:
    """Flags that these models have no use for, with the reason."""
    idle = {}
    if not any(model and model.tokenizer_path for model in (*models, reward)):
        idle["tokenizer_name_or_path"] = "every model has a tokenizer of its own"
    if not reward:
        idle["reward_label"] = "there is no reward model"
    if not reward or not reward.deepspeed_chat_file:
        reason = "it only says how to read a reward model that DeepSpeed-Chat trained"
        idle |= dict.fromkeys(("add_eot_token", "num_padding_at_beginning"), reason)
    elif reward.tokenizer.eos_token == END_MARKER:
        idle["add_eot_token"] = "the reward model's tokenizer has that token already"
    else:
        idle["num_padding_at_beginning"] = "rows are not padded, so the score is read where the text ends"
    return idle


def _say_where_it_reads(config: RlhfConfig, reward: Checkpoint) -> None:
    marker = deepspeed_chat_template(reward, "raw", config.add_eot_token).encode(END_MARKER)
    place = "just before" if reads_before_marker(reward, config) else "at the end of"
    say("reward", f"DeepSpeed-Chat's: read {place} {END_MARKER}, which takes {len(marker)} of its tokens")


def _open_critic(config: RlhfConfig, actor: Checkpoint, reward: Checkpoint | None) -> Checkpoint:
    if path := config.critic_model_name_or_path:
        critic = reward if reward and path == reward.path else open_model(path, config)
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
