"""From any MODEL to a module and its tokenizer."""

from longctx.loading.modules import build, load
from longctx.loading.sources import load_tokenizer
