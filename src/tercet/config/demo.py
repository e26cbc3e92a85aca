"""The flags of the demo."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class DemoConfig:
    """Take a small pretrained model through all three steps, and show its answers before and after PPO."""

    model_name_or_path: str = "distilbert/distilgpt2"
    """The model to start from."""
    judge_name_or_path: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    """A sentiment classifier with a POSITIVE label. It grades the result, and training never sees it."""
    output_dir: str = "output/demo"
    """Where the data, the pipeline's file, its runs and its report go."""
    overwrite_output_dir: bool = False
    """Replace a finished demo in the output folder."""
    seed: int = 1234
    """Seeds the data and the three steps."""
