"""The Llama-style types of transformers, one file each. An export takes the first of them that can hold the model."""

from longctx.models.llama.architectures.gemma3 import GEMMA3, GEMMA3_TEXT
from longctx.models.llama.architectures.granite import GRANITE, GRANITE_HYBRID
from longctx.models.llama.architectures.llama import LLAMA
from longctx.models.llama.architectures.mistral import MINISTRAL, MISTRAL
from longctx.models.llama.architectures.phi3 import PHI3
from longctx.models.llama.architectures.qwen import QWEN2, QWEN3
from longctx.models.llama.architectures.smollm3 import SMOLLM3

HF_FORMATS = (LLAMA, MISTRAL, QWEN2, MINISTRAL, QWEN3, SMOLLM3, GEMMA3_TEXT, GEMMA3, PHI3, GRANITE, GRANITE_HYBRID)
