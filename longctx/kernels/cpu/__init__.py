"""Numba kernels for decoding, and for quantized weights. They are compiled on first use and cached on disk.

Decoding reads every weight once for each token, so its limit is the speed of memory. `launch` takes tensors and checks
them. The compiled loops take addresses, since wrapping a tensor as an array would cost more than many of them.
"""
