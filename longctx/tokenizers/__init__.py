"""tiktoken, SentencePiece and Hugging Face tokenizers behind one interface."""

from longctx.tokenizers.base import Tokenizer
from longctx.tokenizers.formats import TOKENIZER_FILES, open_tokenizer, tokenizer_in

__all__ = ["TOKENIZER_FILES", "Tokenizer", "open_tokenizer", "tokenizer_in"]
