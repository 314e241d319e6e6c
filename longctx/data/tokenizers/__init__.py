"""tiktoken, SentencePiece and Hugging Face tokenizers behind one interface."""

from longctx.data.tokenizers.base import Tokenizer
from longctx.data.tokenizers.opening import TOKENIZER_FILES, open_tokenizer, tokenizer_in

__all__ = ["TOKENIZER_FILES", "Tokenizer", "open_tokenizer", "tokenizer_in"]
