"""The flags of the tools that use a trained model: chat, score and compare."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from tercet.config.errors import UsageError
from tercet.config.rlhf import RlhfConfig


@dataclass(frozen=True, kw_only=True)
class ToolConfig:
    tokenizer_name_or_path: str | None = None
    """For a model folder without a tokenizer, such as DeepSpeed-Chat's."""
    prompt_format: Literal["auto", "chat", "raw"] = "auto"
    """Whether plain text becomes chat turns or is read as written. auto follows the model's tercet.json."""
    system_prompt: str | None = None
    """The system turn of conversations that have none. Unset, the one that the model was trained with."""
    chat_template_kwargs: str | None = None
    """A JSON object of variables for the chat template. Unset, those that the model was trained with."""
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """auto is bf16 on a GPU that has it, else fp32."""
    max_tokens_per_micro_batch: int | None = None
    """Tokens in one forward pass. It changes memory and speed, never the result."""

    def __post_init__(self) -> None:
        self.as_step()

    def as_step(self) -> RlhfConfig:
        """A flag means here what it means in step 3, so step 3's config checks and resolves it."""
        names = {field.name for field in fields(self)} & {field.name for field in fields(RlhfConfig)} - {"output_dir"}
        given = {name: getattr(self, name) for name in names if getattr(self, name) != ()}
        # Step 3 requires these three, and a tool that has no such flag never reads them.
        required: dict[str, Any] = {"actor_model_name_or_path": "", "data_path": ("",), "reward_fn": ("",)}
        return RlhfConfig(**required | given)


@dataclass(frozen=True, kw_only=True)
class GenerationConfig(ToolConfig):
    max_prompt_seq_len: int | None = None
    """Tokens in a prompt; a longer conversation loses its oldest turns. Unset, 1,024 or what the context leaves."""
    max_answer_seq_len: int | None = None
    """Tokens in an answer. Unset, 1,024 or what the context leaves."""
    temperature: float = 1.0
    """Divides the logits. For the likeliest token every time, use --top_k 1."""
    top_p: float = 1.0
    """Sample from the likeliest tokens that hold this much probability."""
    top_k: int = 0
    """Sample from this many likeliest tokens; 0 is all."""
    seed: int = 1234
    """Seeds the sampling."""


@dataclass(frozen=True, kw_only=True)
class ScoringConfig(ToolConfig):
    data_columns: tuple[str, ...] = ()
    """Your names for the columns, such as prompt=Title chosen=Body."""
    data_output_path: str | None = None
    """Where the rows are cached. Unset, in the Hugging Face cache."""
    reward_label: str | None = None
    """The label whose logit is the score, for a classifier that has several."""
    add_eot_token: bool = False
    """As in step 3, for a reward model that DeepSpeed-Chat trained."""
    num_padding_at_beginning: int | None = None
    """As in step 3, for a reward model that DeepSpeed-Chat trained."""


@dataclass(frozen=True, kw_only=True)
class ChatConfig(GenerationConfig):
    """Talk to a language model, one turn per line of input."""

    model_name_or_path: str
    """A folder, such as step 3's actor/, or a hub name."""
    raw_turn: str = "\n\nHuman: {}\n\nAssistant:"
    """In the raw format, the text that a turn of yours becomes, with {} for your words."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if "{}" not in self.raw_turn:
            raise UsageError("--raw_turn has no place for your words. Put {} where they go.")


@dataclass(frozen=True, kw_only=True)
class ScoreConfig(ScoringConfig):
    """Score a file's answers with a reward model: a line of JSON per row, and the accuracy on pairs."""

    model_name_or_path: str
    """Step 2's output, or any sequence classifier."""
    data_path: tuple[str, ...]
    """Files, folders or hub names, whose rows have an answer or a pair of them."""
    held_out: bool = False
    """Score only the rows that the steps hold out of these sources."""


@dataclass(frozen=True, kw_only=True)
class CompareConfig(ScoringConfig, GenerationConfig):
    """Compare language models on held-out prompts: win rate, also at matched length, KL, and their answers."""

    model_name_or_path: tuple[str, ...]
    """Two or more models. The first is the baseline, which each of the others is compared with."""
    data_path: tuple[str, ...] = ()
    """The training data. Only the prompts that the steps hold out of it are asked."""
    eval_data_path: tuple[str, ...] = ()
    """Held-out data, used whole, in place of --data_path."""
    max_prompts: int = 512
    """Ask at most this many different prompts, spread evenly over the held-out ones."""
    reward_model_name_or_path: str | None = None
    """A judge: step 2's output, or any sequence classifier. Each judge gives a verdict of its own."""
    reward_fn: tuple[str, ...] = ()
    """Judges that are functions: FILE.py:NAME, or the built-in `numeric` or `math_verify`."""
    eval_reward_fn: str | None = None
    """One more such judge, as step 3 names it."""
    shown_prompts: int = 3
    """Prompts whose answers are printed side by side."""
    output_dir: str | None = None
    """Where comparison.json goes, with the figures and every answer. Unset, nothing is written."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.model_name_or_path) < 2:
            raise UsageError("--model_name_or_path needs two or more models. Give the baseline, then the others.")
        if bool(self.data_path) == bool(self.eval_data_path):
            raise UsageError(
                "The prompts come from one flag. Give the training data as --data_path, to ask what the steps "
                "held out of it, or held-out data as --eval_data_path."
            )
        if not self.reward_model_name_or_path and not self.functions:
            raise UsageError("A comparison needs a judge. Give --reward_model_name_or_path or --reward_fn.")
        if self.max_prompts < 1 or self.shown_prompts < 0:
            raise UsageError("Give a --max_prompts of at least 1, and a --shown_prompts of at least 0.")

    @property
    def functions(self) -> list[str]:
        return [name for name in (*self.reward_fn, self.eval_reward_fn) if name]
