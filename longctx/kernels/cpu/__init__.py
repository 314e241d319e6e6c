"""Numba kernels for decoding, for attention and for quantized weights. They are compiled on first use, and cached.

The `launch` modules take tensors and check them. The compiled loops take addresses and records, since wrapping a
tensor as an array would cost more than many of them. docs/cpu-kernels.md says how one is written.
"""
