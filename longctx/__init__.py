"""Long-context language models. The public API is what this module exports; see docs/python-api.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from longctx.errors import LongctxError

if TYPE_CHECKING:
    from longctx.loading import load, load_tokenizer

__version__ = "0.1.0"
__all__ = ["LongctxError", "load", "load_tokenizer"]


def __getattr__(name: str) -> Any:
    # Loading imports torch, which `longctx --help` must not wait for.
    if name in ("load", "load_tokenizer"):
        return getattr(import_module("longctx.loading"), name)
    raise AttributeError(f"module 'longctx' has no attribute {name!r}")
