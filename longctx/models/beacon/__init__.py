"""Activation Beacon (Zhang et al., 2024) on the Llama-style decoder. See docs/beacon.md."""
