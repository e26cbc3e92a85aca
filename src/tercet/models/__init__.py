"""Transformers models on packed batches: loading, attention, heads, the parity probe, export."""
