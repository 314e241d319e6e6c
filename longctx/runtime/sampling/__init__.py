"""Choosing the next token. To constrain or penalise it, implement `LogitsProcessor`."""

from longctx.runtime.sampling.processors import LogitsProcessor
from longctx.runtime.sampling.sampler import Sampler, Sampling
