"""A learned reward: step 2's model, or a sequence classifier from elsewhere."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from tercet.config.errors import RunError, UsageError
from tercet.config.rlhf import RlhfConfig
from tercet.data.layouts import Example
from tercet.data.packing import Row
from tercet.data.template import Template
from tercet.data.tokens import Encoder
from tercet.models.classifier import PairClassifier
from tercet.models.loading import Checkpoint, load_classifier, load_scorer
from tercet.models.packed import Reader, Scorer, Unadapted
from tercet.runtime.log import say
from tercet.stages.common.formats import template_of
from tercet.stages.common.passes import infer
from tercet.stages.common.run import Run

# A spread below this share of the mean is rounding, and dividing by it would make rewards out of noise.
MIN_RELATIVE_STD = 1e-5
# DeepSpeed-Chat's step 2 closes every text with these characters, whatever the tokenizer's end token is.
END_MARKER = "<|endoftext|>"


@dataclass
class RewardModel:
    """A decoder reads answers as text, through step 2's encoder, so both steps give one text one score."""

    model: Reader | PairClassifier
    encoder: Encoder | None
    budget: int
    pad_token: int | None = None
    mean: float = 0.0
    std: float = 1.0
    cut_inputs: int = 0
    """Of the answers last scored, how many were too long for the model."""

    def score(self, examples: list[Example]) -> torch.Tensor:
        """[rows]: the raw score of each example's `chosen`."""
        if isinstance(self.model, PairClassifier):
            prompts, answers = [e.last_question for e in examples], [e.chosen or "" for e in examples]
            scores, cut = self.model.score(prompts, answers, self.budget)
        else:
            assert self.encoder
            rows = [_before_padding(row, self.pad_token) for row in self.encoder.encode_all(Encoder.scored, examples)]
            scores, cut = infer(self.model, rows, self.budget), self.encoder.counts.total()
            self.encoder.counts.clear()
        self.cut_inputs = cut
        if not scores.isfinite().all():
            raise RunError("The reward model gave a score that is not finite. Check its weights, or use --dtype fp32.")
        return scores

    def calibrate(self, examples: list[Example]) -> None:
        """Takes the mean and spread of these answers' scores, which then stay fixed."""
        scores = self.score(examples)
        self.mean, std = float(scores.mean()), float(scores.std())
        self.std = std if std > MIN_RELATIVE_STD * abs(self.mean) else 1.0


def label_index(checkpoint: Checkpoint, label: str | None) -> int:
    """Checks that the checkpoint is a reward model, and finds which of its outputs is the score."""
    if not checkpoint.has_score_head:
        raise UsageError(f"{checkpoint.path} is no reward model: it has no score head. Give step 2's output.")
    labels = {name: int(index) for index, name in checkpoint.config.id2label.items()}
    if label is None and len(labels) == 1:
        return 0
    if label not in labels:
        raise UsageError(f"{checkpoint.path} has the labels {', '.join(labels)}. Choose one with --reward_label.")
    return labels[label]


def start_reward_model(run: Run[RlhfConfig], checkpoint: Checkpoint, critic: Scorer | None) -> RewardModel:
    config, label = run.config, label_index(checkpoint, run.config.reward_label)
    if not checkpoint.is_decoder_scorer:
        classifier = load_classifier(checkpoint, config.dtype, label)
        say("reward", f"{checkpoint.path}: frozen, reads the last user turn and the answer as a text pair")
        return RewardModel(classifier, None, run.budget)
    scorer: Reader
    if critic and "reward" not in run.roles:
        scorer = Unadapted(critic)
        say("reward", "the critic's weights, with the adapter off and a frozen copy of the head")
    else:
        with run.loading("reward"):
            scorer = load_scorer(checkpoint, config.dtype, label=label)
        run.freeze("reward", scorer)
    return decoder_reward_model(scorer, checkpoint, own_format(checkpoint, config), run.selection.train, run.budget)


def own_format(checkpoint: Checkpoint, config: RlhfConfig) -> RlhfConfig:
    """It reads text as it was trained to, whatever the actor's format is. DeepSpeed-Chat's takes both formats."""
    return (
        config if checkpoint.deepspeed_chat_file else replace(config, prompt_format="auto", chat_template_kwargs=None)
    )


def decoder_reward_model(
    scorer: Reader, checkpoint: Checkpoint, config: RlhfConfig, examples: Sequence[Example], budget: int
) -> RewardModel:
    """Settles which text the loaded model reads, and where."""
    if checkpoint.deepspeed_chat_file:
        prompt_format = "chat" if config.prompt_format == "chat" else "raw"
        template = deepspeed_chat_template(checkpoint, prompt_format, config.add_eot_token)
        pad_token = checkpoint.tokenizer.eos_token_id if reads_before_marker(checkpoint, config) else None
    else:
        template = template_of(checkpoint, config, examples)
        pad_token = checkpoint.config.get_text_config().pad_token_id
    return RewardModel(scorer, Encoder(template, checkpoint.context), budget, pad_token)


def deepspeed_chat_template(checkpoint: Checkpoint, prompt_format: str, add_eot_token: bool = False) -> Template:
    """The text that such a reward model was trained on: turns as Human and Assistant, and one marker at the end."""
    tokenizer = copy.deepcopy(checkpoint.tokenizer)
    if add_eot_token and END_MARKER not in tokenizer.get_added_vocab():
        # The marker gets the next free id, after the pad token that DeepSpeed-Chat adds under this condition.
        padding = ["[PAD]"] if "llama" in tokenizer.name_or_path and tokenizer.pad_token is None else []
        tokenizer.add_tokens([*padding, END_MARKER], special_tokens=True)
        if len(tokenizer) > checkpoint.config.get_text_config().vocab_size:
            raise UsageError(f"{checkpoint.path} has no embedding for {END_MARKER}. Leave --add_eot_token out.")
    tokenizer.eos_token, tokenizer.chat_template = END_MARKER, None
    return Template(tokenizer, prompt_format, variables={"eos_token": ""})  # no marker after the earlier turns


def reads_before_marker(checkpoint: Checkpoint, config: RlhfConfig) -> bool:
    """DeepSpeed-Chat pads with the end token. If the marker is that token too, it counts as the first of the pads."""
    return config.num_padding_at_beginning == 0 and checkpoint.tokenizer.eos_token == END_MARKER


def _before_padding(row: Row, pad: int | None) -> Row:
    """Reads where transformers does. That differs only for a model from elsewhere that pads with its end token."""
    return (row[0]._replace(reads=np.flatnonzero(row[0].ids != pad)[-1:]),) if row[0].ids[-1] == pad else row
