"""Ranks, DeepSpeed engines and the files of a run."""
