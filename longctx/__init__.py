"""Long-context language models. The public API is what this module exports; see docs/python-api.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from longctx.errors import LongctxError

if TYPE_CHECKING:
    from longctx.checkpoints.saved_cache import load_cache, save_cache
    from longctx.conversion import save
    from longctx.loading import load, load_tokenizer
    from longctx.models.eviction.method import Eviction
    from longctx.models.layers import Mixer

__version__ = "0.2.0"
__all__ = ["Eviction", "LongctxError", "Mixer", "load", "load_cache", "load_tokenizer", "save", "save_cache"]

_HOMES = {
    "Eviction": "longctx.models.eviction.method",
    "Mixer": "longctx.models.layers",
    "save": "longctx.conversion",
    **dict.fromkeys(("load", "load_tokenizer"), "longctx.loading"),
    **dict.fromkeys(("load_cache", "save_cache"), "longctx.checkpoints.saved_cache"),
}


def __getattr__(name: str) -> Any:
    # These import torch, which `longctx --help` must not wait for.
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'longctx' has no attribute {name!r}")
