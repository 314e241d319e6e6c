"""SentencePiece and tiktoken vocabularies as a tokenizer.json, so that an exported model brings its tokenizer."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from longctx.errors import DataError
from longctx.tokenizers.base import BYTE_CHARS, Tokenizer
from longctx.tokenizers.chat import TEMPLATE_FILE

_SPACE = "\u2581"
_PROBE = "It was 1897;  the caf\u00e9's \ufb01rst guests\n\n\tdidn't  leave... \u4e16\u754c \U0001f987 f(x)**2\n"


def sentencepiece_as_hf(tokenizer: Tokenizer, model: Any) -> dict[str, bytes]:
    vocab = {model.id_to_piece(token): token for token in range(model.vocab_size())}
    special = [piece for piece, token in vocab.items() if model.is_control(token) or model.is_unknown(token)]
    scores = {piece: model.get_score(token) for piece, token in vocab.items() if not model.is_byte(token)}
    ranks = {piece: -score for piece, score in scores.items() if piece not in special}
    unknown, in_bytes = model.unk_id(), "<0x00>" in vocab
    prefixed = model.encode("a", out_type=str)[0].startswith(_SPACE)

    def candidates() -> Iterator[Any]:
        """The library does not say which algorithm a model uses, so we keep the one that gives its ids."""
        bpe = models.BPE(
            vocab, _merges_by_rank(ranks), unk_token=model.id_to_piece(unknown), fuse_unk=True, byte_fallback=in_bytes
        )
        unigram = models.Unigram([(piece, scores.get(piece, 0.0)) for piece in vocab], unknown, in_bytes)
        for algorithm in (bpe, unigram):
            backend = tokenizers.Tokenizer(algorithm)
            prefix = [normalizers.Prepend(_SPACE)] if prefixed else []
            backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
            steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
            backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if prefixed else steps)
            backend.add_special_tokens(special)
            yield backend

    return _files_of_faithful(tokenizer, candidates())


def tiktoken_as_hf(
    tokenizer: Tokenizer,
    pattern: str,
    ranks: Mapping[bytes, int],
    specials: Mapping[str, int],
    markers: Mapping[str, int],
) -> dict[str, bytes]:
    vocab = {token.decode("latin-1").translate(BYTE_CHARS): rank for token, rank in ranks.items()}
    backend = tokenizers.Tokenizer(
        models.BPE({**vocab, **specials, **markers}, _merges_by_rank(vocab), ignore_merges=True)
    )
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(specials))
    backend.add_tokens(list(markers))
    return _files_of_faithful(tokenizer, iter([backend]))


def _merges_by_rank(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """Both libraries join whichever two neighbours make the best piece, so every split of a piece is a merge."""
    splits = (
        (piece[:cut], piece[cut:]) for piece in sorted(ranks, key=ranks.__getitem__) for cut in range(1, len(piece))
    )
    return [(left, right) for left, right in splits if left in ranks and right in ranks]


def _files_of_faithful(tokenizer: Tokenizer, candidates: Iterator[Any]) -> dict[str, bytes]:
    probe = _PROBE + tokenizer.decode(range(0, tokenizer.vocab_size, 7))
    backend = next((each for each in candidates if each.encode(probe).ids == tokenizer.encode(probe)), None)
    if backend is None:
        raise DataError(
            "This tokenizer normalises text in a way that longctx cannot write as a tokenizer.json. "
            "Pass --no-tokenizer to export the weights alone."
        )
    return files_of_backend(tokenizer, backend, {})


def files_of_backend(tokenizer: Tokenizer, backend: Any, settings: Mapping[str, Any]) -> dict[str, bytes]:
    """The files with which transformers takes `backend` as it is, with the tokenizer's special tokens."""
    spellings = tokenizer.special_spellings()
    if tokenizer.starts_with_bos and (bos := spellings.get("bos_token")):
        backend.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, tokenizer.bos_id)])
    else:
        backend.post_processor = None
    as_it_is = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    settings, template = {**settings, **as_it_is, **spellings}, tokenizer.chat_template
    return {
        "tokenizer.json": backend.to_str().encode(),
        "tokenizer_config.json": json.dumps(settings, indent=2).encode(),
        **({TEMPLATE_FILE: template.encode()} if template and "chat_template" not in settings else {}),
    }
