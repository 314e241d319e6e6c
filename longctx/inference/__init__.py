"""Completing prompts and scoring samples, with longctx's own models or with vLLM."""

from longctx.inference.engine import Engine, EngineConfig, GenerationConfig
from longctx.inference.launch import open_engine
from longctx.inference.native import NativeEngine
from longctx.inference.stopping import Stops
from longctx.inference.text_generator import TextGenerator
