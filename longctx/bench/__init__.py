"""Timings of longctx beside transformers and the limit of the machine. See docs/performance.md."""
