"""What completes prompts and scores samples: longctx's own models, or vLLM."""

from longctx.inference.engine import Engine, EngineConfig, GenerationConfig
from longctx.inference.native import NativeEngine
from longctx.inference.open_engine import open_engine

__all__ = ["Engine", "EngineConfig", "GenerationConfig", "NativeEngine", "open_engine"]
