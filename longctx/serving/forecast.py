"""Saying how long a prompt will take to read."""

import logging
from time import monotonic

from longctx.models.config import ModelConfig
from longctx.models.registry import meta_model
from longctx.planning.work import prefill_flops

log = logging.getLogger(__name__)

_TIMED_TOKENS, _LONG_SECONDS = 256, 10


class Forecast:
    """Times some early tokens, and scales by FLOPs, since attention makes later ones dearer. It speaks at most once."""

    def __init__(self, config: ModelConfig, tokens: int) -> None:
        self._config, self._tokens = config, tokens
        self._reports = self._read = self._timed_from = 0
        self._began, self._is_done = 0.0, False

    def advance(self, tokens: int) -> None:
        self._reports, self._read = self._reports + 1, self._read + tokens
        if self._reports <= 2:  # what was in the prefix cache, and the chunk that waits for the kernels to load
            self._timed_from, self._began = self._read, monotonic()
        elif not self._is_done and self._read - self._timed_from >= _TIMED_TOKENS:
            self._is_done = True
            plain = meta_model(self._config)  # quantized layers have no weights to count
            start, now, end = (prefill_flops(plain, n) for n in (self._timed_from, self._read, self._tokens))
            if (seconds := (monotonic() - self._began) * (end - now) / (now - start)) >= _LONG_SECONDS:
                left, wait = f"{self._tokens - self._read:,}", _roughly(seconds)
                log.info("%s tokens are left to read, which will take about %s.", left, wait)


def _roughly(seconds: float) -> str:
    return f"{round(seconds, -1):.0f} seconds" if seconds < 90 else f"{seconds / 60:,.0f} minutes"
