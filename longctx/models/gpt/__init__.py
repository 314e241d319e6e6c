"""Decoders with a learned position table: GPT-2 and OPT."""

from longctx.models.gpt.config import GptConfig
from longctx.models.gpt.huggingface import HF_FORMATS
from longctx.models.gpt.model import Gpt
