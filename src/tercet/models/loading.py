"""Loads models. A `Checkpoint` is all that can be known, and checked, before any weights are read."""

import copy
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from tercet.config.errors import UsageError, first_line
from tercet.models import deepspeed_chat
from tercet.models.classifier import PairClassifier
from tercet.models.linear import speed_up
from tercet.models.packed import Policy, Scorer
from tercet.runtime import ranks, shards
from tercet.runtime.failures import is_out_of_memory
from tercet.runtime.manifest import Manifest, read_manifest

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
TRAINING_NOISE = re.compile(r"dropout|pdrop|layerdrop|jitter")
NEW_PAD_TOKEN = "<|tercet_pad|>"
# What DeepSpeed-Chat's models would have recorded: they are trained without a chat template.
DEEPSPEED_CHAT = Manifest(step="DeepSpeed-Chat", fingerprint="", data_split=None, shares=[], prompt_format="raw")


@dataclass(frozen=True)
class Checkpoint:
    path: str
    config: Any
    tokenizer: Any
    manifest: Manifest | None
    tokenizer_path: str | None = None
    """Where the tokenizer is from, if it is not the model's own."""
    deepspeed_chat_file: str | None = None
    """The weights of a reward model or critic in DeepSpeed-Chat's layout."""

    @property
    def context(self) -> int:
        config = self.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # past this, one long sequence changes the positions of all in a batch
            return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
        return getattr(config, "max_position_embeddings", None) or sys.maxsize

    @property
    def has_score_head(self) -> bool:
        names = self.config.architectures or ()
        return bool(self.deepspeed_chat_file) or any(name.endswith("ForSequenceClassification") for name in names)

    @cached_property
    def is_decoder_scorer(self) -> bool:
        """Whether, as a classifier, it is a decoder under a linear head that reads the last token."""
        return hasattr(skeleton(self, is_scorer=True), "score") and self.tokenizer.eos_token is not None

    def require_language_model(self) -> None:
        is_causal = type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if self.has_score_head or not is_causal or self.tokenizer.eos_token is None:
            raise UsageError(f"{self.path} is not a causal language model. Give a model that generates text.")

    def require_scorer(self) -> None:
        """Checks that the model has, or can be given, a head with one score."""
        if type(self.config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            raise UsageError(
                f"Transformers has no score head for {self.path}'s architecture, {self.config.model_type}. "
                "Start the reward model and the critic from a model of another family."
            )
        if self.has_score_head and self.config.num_labels != 1:
            raise UsageError(f"{self.path} has {self.config.num_labels} labels. Give a model with one score.")
        if not self.is_decoder_scorer:
            raise UsageError(f"{self.path} is not a decoder with a score head. Give a causal model.")

    def has_vocabulary_of(self, other: "Checkpoint") -> bool:
        """Whether each of the other's tokens has the same id here."""
        return other.tokenizer.get_vocab().items() <= self.tokenizer.get_vocab().items()


def open_checkpoint(path: str, tokenizer_path: str | None = None, prefer_own: bool = False) -> Checkpoint:
    """The tokenizer at `tokenizer_path` replaces the model's own; with `prefer_own`, only one that is unusable."""
    folder = Path(path)
    if folder.is_dir() and not (folder / "config.json").is_file():
        cure = f"Did you mean {folder / 'actor'}?" if (folder / "actor").is_dir() else "Give a finished step's output."
        raise UsageError(f"{path} holds no model: it has no config.json. {cure}")
    if not folder.is_dir() and (path.startswith((".", "/")) or len(folder.parts) > 2 or folder.is_file()):
        raise UsageError(f"There is no model folder {path} (the working folder is {Path.cwd()}). Check the path.")
    try:
        config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot open the model {path}: {first_line(error)}. Check the path or name.") from error
    tokenizer = None
    if prefer_own or not tokenizer_path:
        with suppress(UsageError) if tokenizer_path else nullcontext():
            tokenizer, tokenizer_path = _open_tokenizer(path, config, None), None
    if tokenizer is None:
        tokenizer = _open_tokenizer(path, config, tokenizer_path)
    for settings in (config, config.get_text_config()):
        for name, value in list(vars(settings).items()):
            if TRAINING_NOISE.search(name) and isinstance(value, float):
                setattr(settings, name, 0.0)
    manifest, reward_file = read_manifest(path), deepspeed_chat.reward_file(path, config)
    if reward_file:  # its pad token is the end token, and the score is read there all the same
        config.num_labels, config.pad_token_id = 1, None
    if reward_file or (tokenizer_path and deepspeed_chat.is_its_config(config)):
        manifest = manifest or DEEPSPEED_CHAT
    vars(config).pop("end_token_id", None)  # or what is exported from it would pass for DeepSpeed-Chat's
    return Checkpoint(path, config, tokenizer, manifest, tokenizer_path, reward_file)


def _open_tokenizer(path: str, config: Any, other_path: str | None) -> Any:
    def unusable(cause: str) -> UsageError:
        subject = f"--tokenizer_name_or_path {other_path} is no tokenizer for {path}"
        return UsageError(
            f"{subject if other_path else f'{path} has no tokenizer that can be used'}: {cause}. "
            "Give --tokenizer_name_or_path the model that it was trained from."
        )

    # DeepSpeed-Chat notes the end token of the tokenizer that it trained with, but does not save that tokenizer.
    has_own = not other_path and (Path(path) / "tokenizer_config.json").exists()
    is_theirs = deepspeed_chat.is_its_config(config) and not has_own and (other_path or Path(path).is_dir())
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(other_path or path, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises no narrower class
        raise unusable("DeepSpeed-Chat saves none" if is_theirs and not other_path else first_line(error)) from error
    # Where the files are missing, transformers makes a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
        raise unusable("it has no vocabulary")
    if other_path and len(tokenizer) > (rows := config.get_text_config().vocab_size):
        raise unusable(f"it has {len(tokenizer):,} tokens, and the model {rows:,}")
    if is_theirs and config.end_token_id != tokenizer.eos_token_id:
        raise unusable(f"its end token is number {tokenizer.eos_token_id}, and the model's {config.end_token_id}")
    return tokenizer


def skeleton(checkpoint: Checkpoint, is_scorer: bool) -> Any:
    """The model's layers and shapes, without weights."""
    auto = transformers.AutoModelForSequenceClassification if is_scorer else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = auto.from_config(copy.deepcopy(checkpoint.config))
    return model


@contextmanager
def sharding(settings: dict[str, Any]) -> Iterator[None]:
    """If the settings say ZeRO-3, transformers cuts each layer up as it makes it, so no device holds them all."""
    announced = HfDeepSpeedConfig(settings)  # global to the process, for as long as this name holds it
    try:
        yield
    finally:
        del announced
        unset_hf_deepspeed_config()


def load_policy(checkpoint: Checkpoint, dtype: str, temperature: float = 1.0) -> Policy:
    model = _load(transformers.AutoModelForCausalLM, checkpoint, copy.deepcopy(checkpoint.config), dtype, set())
    return Policy(model, temperature)


def load_scorer(checkpoint: Checkpoint, dtype: str, head_seed: int | None = None, label: int = 0) -> Scorer:
    """Keeps the checkpoint's score head if it has one. A new head is random given a seed, else zero."""
    config = copy.deepcopy(checkpoint.config)
    new = set() if checkpoint.has_score_head else {"score.weight"}
    if new:
        config.num_labels = 1
    model = _load(transformers.AutoModelForSequenceClassification, checkpoint, config, dtype, new)
    if new:
        head = torch.zeros(shards.shape(model.score.weight))
        if head_seed is not None:
            head.normal_(std=(head.shape[1] + 1) ** -0.5, generator=torch.Generator().manual_seed(head_seed))
        shards.overwrite(model.score.weight, head)
    return Scorer(model, label)


def load_classifier(checkpoint: Checkpoint, dtype: str, label: int) -> PairClassifier:
    model = _load(transformers.AutoModelForSequenceClassification, checkpoint, checkpoint.config, dtype, set())
    return PairClassifier(model, checkpoint.tokenizer, checkpoint.context, label)


def give_pad_token(scorer: Scorer, tokenizer: Any, last_tokens: set[int], vocabulary: int = 0) -> None:
    """Transformers reads a score at the last token that is not padding, so padding must be no closing token.

    Adds a token if none will serve, and grows the embeddings to hold it and `vocabulary` ids.
    """
    candidates = tokenizer.pad_token_id, tokenizer.unk_token_id, tokenizer.bos_token_id
    pad = next((token for token in candidates if token is not None and token not in last_tokens), None)
    name = NEW_PAD_TOKEN if pad is None else tokenizer.convert_ids_to_tokens(pad)
    tokenizer.add_special_tokens({"pad_token": name})
    rows = shards.shape(scorer.model.get_input_embeddings().weight)[0]
    if (needed := max(len(tokenizer), vocabulary)) > rows:
        weight = scorer.model.resize_token_embeddings(needed, mean_resizing=False).weight
        with shards.gathered([weight], to_modify=True):
            weight.data[rows:] = 0  # and not what the random state happens to give
    scorer.model.config.pad_token_id = scorer.text_config.pad_token_id = tokenizer.pad_token_id


def _load(auto: Any, checkpoint: Checkpoint, config: Any, dtype: str, new_weights: set[str]) -> Any:
    options = {"config": config, "dtype": DTYPES[dtype], "output_loading_info": True, "trust_remote_code": False}
    try:
        if file := checkpoint.deepspeed_chat_file:
            # Not through `key_mapping`, which transformers would undo as it saves the model.
            kind = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
            weights = deepspeed_chat.classifier_weights(file, kind.base_model_prefix)
            model, report = kind.from_pretrained(None, state_dict=weights, **options)
            model.name_or_path = model.config.name_or_path = checkpoint.path
        else:
            model, report = auto.from_pretrained(checkpoint.path, **options)
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        if is_out_of_memory(error):
            raise
        raise UsageError(f"Cannot load {checkpoint.path}: {first_line(error)}. Give a whole model folder.") from error
    # Transformers fills a missing weight with random numbers and goes on.
    if missing := sorted(set(report["missing_keys"]) - new_weights):
        raise UsageError(f"{checkpoint.path} lacks {len(missing)} weights, such as {missing[0]}. Give a whole model.")
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    if shards.is_sharded(next(model.parameters())):
        for buffer in model.buffers():
            buffer.data = buffer.data.to(ranks.device())
    else:
        speed_up(model.to(ranks.device()))
    return model
