"""The three steps. Each has a `run(config)`, and none imports another."""
