"""The tokenizer of a new model: one that is named, or SentencePiece trained on a sample of the data."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from itertools import chain

from longctx.config.arithmetic import ceil_div
from longctx.config.schema import DataConfig, TokenizerConfig
from longctx.data.corpus import training_sources
from longctx.data.source_files import Source
from longctx.errors import ConfigError, DataError
from longctx.files import cache_root, make_private_folder, new_file
from longctx.tokenizers import Tokenizer, open_tokenizer
from longctx.tokenizers.sentencepiece import SentencePieceTokenizer, train_sentencepiece
from longctx.tokenizers.settings import MODEL_FILE

log = logging.getLogger(__name__)

DEFAULT_PIECES = 2048
_TOKENIZER_SAMPLE_CHARS = 1 << 23
_SENTENCE_CHARS = 4096


def tokenizer_for(config: TokenizerConfig, data: DataConfig) -> Tokenizer:
    """Open the tokenizer that `config` names, or train one on the data."""
    if config.path is None:
        return _trained_tokenizer(config.vocab_size or DEFAULT_PIECES, data)
    tokenizer = open_tokenizer(config.path, pad_to_multiple=config.pad_to_multiple)
    if config.vocab_size not in (None, tokenizer.vocab_size):
        raise ConfigError(
            f"tokenizer.vocab_size={config.vocab_size}, but {config.path} has {tokenizer.vocab_size} tokens. "
            "Set tokenizer.vocab_size=null to take its own size."
        )
    return tokenizer


def _trained_tokenizer(pieces: int, data: DataConfig) -> Tokenizer:
    sample = list(_sample_sentences(training_sources(data), data.text_field))
    if not sample:
        raise DataError(f"There is no text in {', '.join(data.path or [])}. Give files that have some.")
    name = hashlib.sha256(json.dumps([pieces, sample]).encode()).hexdigest()[:32]
    path = cache_root(data.cache_dir) / "tokenizers" / f"{name}.model"
    if not path.is_file():
        log.info("Training a SentencePiece tokenizer of %s pieces", f"{pieces:,}")
        model = train_sentencepiece(sample, pieces)
        make_private_folder(path.parent)
        with new_file(path, force=True) as partial:
            partial.write_bytes(model)
    return SentencePieceTokenizer({MODEL_FILE: path.read_bytes()}, {})


def _sample_sentences(sources: Sequence[Source], text_field: str | None) -> Iterator[str]:
    """Yield the starts of up to 1,024 files of each source. Short files leave their share to the later ones."""
    total = sum(source.weight for source in sources)
    for source in sources:
        budget = int(_TOKENIZER_SAMPLE_CHARS * source.weight / total)
        files = source.files[:: ceil_div(len(source.files), 1024)]
        for index, path in enumerate(files):
            keep = budget - budget // (len(files) - index)
            chunks = chain.from_iterable(source.documents(text_field, [path]))
            for sentence in (
                text[i : i + _SENTENCE_CHARS] for text in chunks for i in range(0, len(text), _SENTENCE_CHARS)
            ):
                yield sentence
                budget -= len(sentence)
                if budget <= keep:
                    break
