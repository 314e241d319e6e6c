"""From an experiment to a finished run folder. See docs/training.md."""
