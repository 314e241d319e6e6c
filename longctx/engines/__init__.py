"""What completes prompts and scores samples: longctx's own models, or vLLM."""

from longctx.engines.base import Decoding, Engine, Placement
from longctx.engines.native import NativeEngine
from longctx.engines.opening import open_engine

__all__ = ["Decoding", "Engine", "NativeEngine", "Placement", "open_engine"]
