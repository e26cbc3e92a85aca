"""Generation from the weights that are being trained."""
