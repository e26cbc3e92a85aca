"""The flags of every step."""

import json
import math
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Literal, Self

from tercet.config.errors import UsageError

ZeroStage = Literal["auto", 0, 1, 2, 3]
LORA_RATE_FACTOR = 10


@dataclass(frozen=True, kw_only=True)
class Optimization:
    """How one model is trained."""

    learning_rate: float
    weight_decay: float
    zero_stage: ZeroStage
    gradient_checkpointing: bool
    lora_dim: int
    lora_alpha: int
    lora_module_name: str


@dataclass(frozen=True, kw_only=True)
class StepConfig:
    name: ClassVar[str]
    number: ClassVar[int]
    default_rates: ClassVar[dict[str, float]]
    """For each trained model, by the prefix of its flags, the learning rate without LoRA."""

    data_path: tuple[str, ...]
    """Files, folders, or data sets on the Hugging Face hub as NAME, NAME:CONFIG or NAME:CONFIG:SPLIT."""
    data_weights: tuple[float, ...] = ()
    """Each source's proportion of the training rows. Unset, every row counts once."""
    data_columns: tuple[str, ...] = ()
    """Your names for the columns, such as prompt=Title chosen=Body."""
    data_split: str | None = None
    """Weights of the three steps' shares of each source, such as 2,4,4. Unset, only preference pairs are cut."""
    eval_data_path: tuple[str, ...] = ()
    """Held-out data, used whole. Unset, the source's test split serves, or else 5% of its prompts."""
    data_output_path: str | None = None
    """Where tokenised data is cached. Unset, in the Hugging Face cache."""
    preprocessing_num_workers: int | None = None
    """Processes that tokenise. Unset, one per core, up to 16."""
    tokenizer_name_or_path: str | None = None
    """For a model folder without a tokenizer, such as DeepSpeed-Chat's. Before step 3 it also replaces a model's."""
    prompt_format: Literal["auto", "chat", "raw"] = "auto"
    """Whether rows of plain strings become chat turns or are joined as written. auto follows the earlier step."""
    system_prompt: str | None = None
    """The system turn of conversations that have none. Unset, the earlier step's."""
    chat_template_kwargs: str | None = None
    """A JSON object of variables for the chat template. Unset, the earlier step's."""

    output_dir: str
    """Where the model, the metrics and the resolved flags go."""
    overwrite_output_dir: bool = False
    """Replace a finished run in the output folder."""
    enable_tensorboard: bool = True
    """Write TensorBoard events beside metrics.jsonl."""
    tensorboard_path: str | None = None
    """Also write the events here, in a folder named after --output_dir."""
    save_interval: int = 0
    """Save a checkpoint every so many steps."""
    save_minutes: float = 15.0
    """Save a checkpoint whenever this long has passed since the last; 0 never."""
    save_total_limit: int = 2
    """Checkpoints to keep."""
    resume_with_changes: bool = False
    """Resume from the folder's checkpoint although flags or inputs differ, say after mending a reward function."""
    dry_run: bool = False
    """Check everything and print the plan, but load no weights."""

    num_train_epochs: int = 1
    """Passes over the training rows."""
    max_steps: int | None = None
    """Run this many steps (in step 3, rollouts) in place of whole passes."""
    eval_interval: int = 0
    """Evaluate every so many steps, as well as at the start and the end."""
    gradient_accumulation_steps: int = 1
    """Multiplies the rows of an optimizer step. To save memory, lower --max_tokens_per_micro_batch."""
    lr_scheduler_type: Literal[
        "linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup"
    ] = "cosine"
    """How the learning rate moves over the run."""
    warmup_ratio: float = 0.03
    """The share of the optimizer steps that warm the learning rate up."""
    num_warmup_steps: int | None = None
    """The number of optimizer steps that warm up, in place of a share."""
    adam_beta1: float = 0.9
    """AdamW's decay of the mean gradient."""
    adam_beta2: float = 0.95
    """AdamW's decay of the mean squared gradient."""
    max_grad_norm: float = 1.0
    """Gradients are clipped to this norm; 0 turns clipping off."""
    seed: int = 1234
    """Seeds the order of rows, new heads and sampling. It has no part in --data_split."""

    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """auto is bf16 on a GPU that has it, else fp32."""
    max_tokens_per_micro_batch: int | None = None
    """Tokens in one forward pass. It changes memory and speed, never the result. Unset, it fits the device."""
    compile: Literal["auto", "true", "false"] = "auto"
    """Whether torch.compile fuses the layers, the log-probs and sampling. auto does so on a GPU, for a long run."""
    offload: bool = False
    """Keep the optimizer's state in CPU memory, and under ZeRO-3 the weights too."""
    deepspeed_config: str | None = None
    """A JSON file of DeepSpeed settings, merged over Tercet's."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, float) and not math.isfinite(value):
                raise UsageError(f"--{field.name} is {value}. Give a finite number.")
        if not self.data_path:
            raise UsageError("--data_path names no data. Give it a file or a hub name.")
        weights = self.data_weights
        if weights and (len(weights) != len(self.data_path) or not all(0 < weight < math.inf for weight in weights)):
            raise UsageError(f"--data_weights needs a weight above 0 for each of the {len(self.data_path)} sources.")
        self.require_positive("preprocessing_num_workers")
        self.require_positive(
            "num_train_epochs", "max_steps", "gradient_accumulation_steps", "max_tokens_per_micro_batch"
        )
        self.require_between(0, math.inf, "eval_interval", "num_warmup_steps", "max_grad_norm")
        self.require_between(0, 2**32 - 1, "seed")
        self.require_between(0, 1, "warmup_ratio")
        self.require_between(0, 0.999999, "adam_beta1", "adam_beta2")
        self.require_between(0, math.inf, "save_interval", "save_minutes")
        self.require_positive("save_total_limit", *(f"{prefix}lora_alpha" for prefix in self.default_rates))
        for name in ("learning_rate", "weight_decay", "lora_dim"):
            self.require_between(0, math.inf, *(prefix + name for prefix in self.default_rates))
        self.split_weights()
        self.template_variables()

    def require_positive(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and value <= 0:
                raise UsageError(f"--{name} is {value}. Give a value above 0.")

    def require_between(self, low: float, high: float, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                allowed = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
                raise UsageError(f"--{name} is {value}. Give a value {allowed}.")

    def split_weights(self) -> list[float] | None:
        if self.data_split is None:
            return None
        try:
            weights = [float(part) for part in self.data_split.split(",")]
        except ValueError:
            weights = []
        if len(weights) != 3 or not all(0 <= weight < math.inf for weight in weights):
            raise UsageError(f"--data_split is {self.data_split!r}. Give three weights, one per step, such as 2,4,4.")
        if weights[self.number - 1] == 0:
            raise UsageError(
                f"--data_split {self.data_split} leaves step {self.number} an empty share. "
                f"Raise weight {self.number}, or give this step every row with --data_split {self.whole_split}."
            )
        return weights

    def template_variables(self) -> dict[str, Any] | None:
        if self.chat_template_kwargs is None:
            return None
        try:
            variables = json.loads(self.chat_template_kwargs)
        except ValueError:
            variables = None
        if not isinstance(variables, dict):
            raise UsageError("""--chat_template_kwargs is no JSON object. Write it as '{"enable_thinking": false}'.""")
        if reserved := sorted(variables.keys() & {"add_generation_prompt", "tokenize", "messages", "conversation"}):
            raise UsageError(f"--chat_template_kwargs sets {reserved[0]}, which Tercet sets itself. Leave it out.")
        return variables

    @property
    def whole_split(self) -> str:
        """The --data_split that gives this step every row."""
        return ",".join("1" if number == self.number else "0" for number in (1, 2, 3))

    @property
    def model_paths(self) -> list[str]:
        """The models that this step starts from."""
        raise NotImplementedError

    @property
    def other_inputs(self) -> list[str]:
        """Files, apart from the data and the models, on which the result depends."""
        return [self.tokenizer_name_or_path] if self.tokenizer_name_or_path else []

    @property
    def longest_row(self) -> int:
        """The tokens of the longest row that the limits allow. A micro-batch holds at least one row."""
        raise NotImplementedError

    def global_batch(self, ranks: int) -> list[int]:
        """The sizes, over all ranks, that a run keeps from one try to the next."""
        raise NotImplementedError

    def optimization(self, prefix: str) -> Optimization:
        return Optimization(**{field.name: getattr(self, prefix + field.name) for field in fields(Optimization)})

    def with_rates(self, prefixes: list[str]) -> Self:
        """With the learning rates of these models resolved."""
        rates: dict[str, Any] = {
            f"{prefix}learning_rate": round(rate * (LORA_RATE_FACTOR if self.optimization(prefix).lora_dim else 1), 12)
            for prefix, rate in self.default_rates.items()
            if prefix in prefixes
        }
        return replace(self, **{name: rate for name, rate in rates.items() if getattr(self, name) is None})

    def idle_flags(self, ranks: int) -> dict[str, str]:
        """Flags that others make pointless, with the reason."""
        idle: dict[str, str] = {}
        for prefix in self.default_rates:
            if not self.optimization(prefix).lora_dim:
                idle |= dict.fromkeys((f"{prefix}lora_alpha", f"{prefix}lora_module_name"), f"--{prefix}lora_dim is 0")
        if self.max_steps is not None:
            idle["num_train_epochs"] = "--max_steps sets the length of the run"
        if self.num_warmup_steps is not None:
            idle["warmup_ratio"] = "--num_warmup_steps sets the warm-up"
        if self.lr_scheduler_type == "constant":
            reason = "the constant schedule has no warm-up (constant_with_warmup has)"
            idle |= dict.fromkeys(("warmup_ratio", "num_warmup_steps"), reason)
        return idle

    def evaluates_at(self, step: int, steps: int) -> bool:
        return step == steps or bool(self.eval_interval and step % self.eval_interval == 0)

    def is_set(self, name: str) -> bool:
        return getattr(self, name) != getattr(type(self), name, None)
