"""The mathematics of RLHF: tensors in, tensors out, torch only.

Per-token tensors are [rows, longest answer], with a boolean `mask` that is true on answer tokens.
No result depends on what the padding holds, and results hold 0.0 there.
"""
