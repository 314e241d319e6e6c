"""Measuring models. See docs/evaluation.md."""
