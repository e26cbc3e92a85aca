"""Commands that are built on the steps."""
