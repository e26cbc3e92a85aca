"""From files to packed batches: sources, layouts, splits, tokens, packing."""
