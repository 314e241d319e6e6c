"""The Llama-style decoder: Llama, Mistral and Qwen2."""

from longctx.models.llama.config import LlamaConfig
from longctx.models.llama.huggingface import HF_FORMATS
from longctx.models.llama.model import Llama

__all__ = ["HF_FORMATS", "Llama", "LlamaConfig"]
