"""Numba kernels for decoding a few tokens at a time. They are compiled on first use and cached on disk.

Decoding reads every weight once for each token, so its limit is the speed of memory. `launch` takes tensors, `loops`
holds the compiled code, and `simd` gives that code vector instructions.
"""
