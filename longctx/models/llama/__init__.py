"""The Llama-style decoder: Llama, Mistral, Qwen, SmolLM3, Gemma, Phi and Granite, with their experts and hybrids."""

from longctx.models.llama.architectures import HF_FORMATS
from longctx.models.llama.config import LlamaConfig
from longctx.models.llama.model import Llama
