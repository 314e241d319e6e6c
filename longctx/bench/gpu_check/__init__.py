"""`make gpu-check`: all that only a GPU can show, in one run that downloads nothing.

The checks of kernels and models import neither Lightning nor Hydra, so they run on a machine that lacks those.
"""
