"""Flags and their checks. Nothing here imports torch, so `--help` and most mistakes cost no time."""
