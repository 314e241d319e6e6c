"""tiktoken, SentencePiece and Hugging Face tokenizers behind one interface."""

from longctx.tokenizers.base import Tokenizer
from longctx.tokenizers.formats import fetch_with_tokenizer, open_tokenizer, tokenizer_in
