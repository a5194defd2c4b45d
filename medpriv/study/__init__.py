"""The config, and the stages that a one-machine study runs."""
