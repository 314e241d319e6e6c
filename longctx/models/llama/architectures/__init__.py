"""The Llama-style types of transformers, one file each. An export takes the first of them that can hold the model."""

from longctx.models.llama.architectures.gemma3 import GEMMA3, GEMMA3_TEXT
from longctx.models.llama.architectures.gemma4 import GEMMA4, GEMMA4_TEXT
from longctx.models.llama.architectures.granite import GRANITE, GRANITE_HYBRID, GRANITE_MOE
from longctx.models.llama.architectures.llama import LLAMA
from longctx.models.llama.architectures.mistral import MINISTRAL, MISTRAL
from longctx.models.llama.architectures.phi3 import PHI3
from longctx.models.llama.architectures.qwen import QWEN2, QWEN3, QWEN3_MOE
from longctx.models.llama.architectures.qwen3_5 import QWEN3_5, QWEN3_5_MOE, QWEN3_5_MOE_TEXT, QWEN3_5_TEXT
from longctx.models.llama.architectures.smollm3 import SMOLLM3

HF_FORMATS = (
    *(LLAMA, MISTRAL, QWEN2, MINISTRAL, QWEN3, SMOLLM3, GEMMA3_TEXT, GEMMA3, PHI3, GRANITE, GRANITE_MOE),
    *(GRANITE_HYBRID, QWEN3_MOE, QWEN3_5_TEXT, QWEN3_5, QWEN3_5_MOE_TEXT, QWEN3_5_MOE, GEMMA4_TEXT, GEMMA4),
)
