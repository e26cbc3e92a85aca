"""The flags of `tercet data`."""

from dataclasses import dataclass
from typing import Literal

from tyro.conf import Positional


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """Show how a source is read: its layout, the rows kept and dropped, their lengths, and a sample."""

    data_path: Positional[str]
    """A file, a folder or a hub name."""
    jsonl: bool = False
    """Print nothing but each row as it was read, as JSON with prompt, chosen and rejected."""
    data_columns: tuple[str, ...] = ()
    """Your names for the columns, such as prompt=Title chosen=Body."""
    model_name_or_path: str | None = None
    """The model whose tokenizer and template apply. Unset, four bytes count as a token."""
    tokenizer_name_or_path: str | None = None
    """The tokenizer for a model folder that has none."""
    max_seq_len: int | None = None
    """The limit of steps 1 and 2."""
    max_prompt_seq_len: int | None = None
    """The limit of step 3."""
    prompt_format: Literal["auto", "chat", "raw"] = "auto"
    """As in the steps."""
    system_prompt: str | None = None
    """As in the steps."""
    chat_template_kwargs: str | None = None
    """As in the steps."""
    data_output_path: str | None = None
    """As in the steps."""
