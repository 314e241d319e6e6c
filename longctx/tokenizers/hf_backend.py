"""The `tokenizers` object that transformers builds from a folder's files."""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from longctx.tokenizers.base import any_of
from longctx.tokenizers.export import merges_by_rank
from longctx.tokenizers.hf_classes import CLASSES, SPACE, Pipeline, piece_decoder
from longctx.tokenizers.hf_settings import MODEL_FILE, HfSettings, Token, read_sentencepiece


def build_backend(files: Mapping[str, bytes], settings: HfSettings) -> Any:
    make_pipeline = CLASSES[settings.class_name].pipeline if settings.class_name else None
    if "tokenizer.json" in files:
        backend = Tokenizer.from_buffer(files["tokenizer.json"])
        if settings.class_name is None:
            return backend
    elif "merges.txt" in files:
        if settings.class_name is None and "Qwen" in str(settings.values.get("tokenizer_class")):
            raise ValueError("Qwen's splitting rules are only in its tokenizer.json, which is missing")
        lines = files["merges.txt"].decode().splitlines()
        merges = [line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")]
        backend = Tokenizer(models.BPE(settings.read_json("vocab.json"), merges))
        make_pipeline = make_pipeline or CLASSES["GPT2Tokenizer"].pipeline
    else:
        backend = _from_sentencepiece(files[MODEL_FILE], settings, has_class=make_pipeline is not None)
    if make_pipeline is not None:
        backend = _with_pipeline(
            backend, make_pipeline(settings.values), all_added="tokenizer.json" not in files or not settings.lists_added
        )
    _add_tokens(backend, settings)
    return backend


def _with_pipeline(backend: Any, pipeline: Pipeline, *, all_added: bool) -> Any:
    """Keep the vocabulary, the merges and what goes around a text. Without `all_added`, only new ids stay added."""
    if not isinstance(model := backend.model, models.BPE):
        raise ValueError(f"its class is for BPE, and its model is {type(model).__name__}")
    model.dropout, model.ignore_merges, model.byte_fallback = None, False, pipeline.byte_fallback
    rebuilt = Tokenizer(model)
    rebuilt.normalizer, rebuilt.pre_tokenizer, rebuilt.decoder = pipeline[:3]
    rebuilt.post_processor = backend.post_processor
    first = 0 if all_added else rebuilt.get_vocab_size()
    rebuilt.add_tokens([token for index, token in sorted(backend.get_added_tokens_decoder().items()) if index >= first])
    if backend.padding:
        rebuilt.enable_padding(**backend.padding)
    return rebuilt


def _add_tokens(backend: Any, settings: HfSettings) -> None:
    listed, named = settings.added_tokens, set(settings.special_tokens.values())
    backend.add_tokens([AddedToken(**token) for token in listed.values()])
    if any(backend.token_to_id(token["content"]) != index for index, token in listed.items()):
        raise ValueError("the ids of the added tokens do not follow on from the vocabulary")
    added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    for token in settings.declared_special:
        content = token["content"]
        if content not in added:
            if settings.class_name or backend.token_to_id(content) is not None:
                special: Token = token | {"special": True}
                backend.add_special_tokens([AddedToken(**special)])
        elif content in named:
            backend.add_special_tokens([added[content]])
    if settings.class_name and CLASSES[settings.class_name].resets_flags:
        backend.add_special_tokens([token["content"] for token in settings.declared_special])


def _from_sentencepiece(content: bytes, settings: HfSettings, *, has_class: bool) -> Any:
    """A class ranks merges by id. Without one, the result follows the model's own scores and normalisation."""
    proto = read_sentencepiece(content)
    trainer, rules, kinds = proto.trainer_spec, proto.normalizer_spec, proto.SentencePiece
    renamed = {} if has_class else {index: token["content"] for index, token in settings.added_tokens.items()}
    pieces = {renamed.get(index, piece.piece): piece for index, piece in enumerate(proto.pieces)}
    vocab = {name: index for index, name in enumerate(pieces)}
    user_defined = [name for name, piece in pieces.items() if piece.type == kinds.USER_DEFINED]
    if has_class or trainer.model_type == trainer.BPE:
        scores = {name: -piece.score for name, piece in pieces.items() if piece.type == kinds.NORMAL}
        merges = merges_by_rank(vocab if has_class else scores)
        options = {"byte_fallback": trainer.byte_fallback, "ignore_merges": bool(user_defined)}
        model: Any = models.BPE(vocab, merges, unk_token=trainer.unk_piece, fuse_unk=True, **options)
    else:
        scored = [(name, piece.score) for name, piece in pieces.items()]
        model = models.Unigram(scored, trainer.unk_id, trainer.byte_fallback)
    backend = Tokenizer(model)
    if not settings.extra_special:  # which take the place of the model's own
        backend.add_special_tokens([name for name, piece in pieces.items() if piece.type == kinds.CONTROL])
        backend.add_tokens([AddedToken(name, normalized=False) for name in user_defined if has_class])
    if has_class:
        return backend

    legacy = settings.values.get("legacy", True)
    steps: list[Any] = [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    if rules.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" +"), " ")]
    steps.append(normalizers.Replace(" ", SPACE))
    splits: list[Any] = []
    if rules.add_dummy_prefix:
        for token in settings.added_tokens.values():
            token["normalized"] = False  # or a space before it would be doubled
        splits.append(pre_tokenizers.Metaspace(SPACE, "always" if legacy else "first", split=False))
        if legacy:  # Metaspace adds no space before a space, and SentencePiece does
            steps.append(normalizers.Replace(Regex(rf"\A{SPACE}"), 2 * SPACE))
    if user_defined:
        splits.append(pre_tokenizers.Split(Regex(any_of(user_defined).pattern), "isolated"))
    backend.normalizer, backend.pre_tokenizer = normalizers.Sequence(steps), pre_tokenizers.Sequence(splits)
    backend.decoder = piece_decoder(strips_space=rules.add_dummy_prefix)
    return backend
