"""Finding out which tokenizer a name, a file or a folder holds."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from longctx.errors import DataError, abridge, suggest
from longctx.files import interpreting, plain_names, read_versioned
from longctx.files.hub import Hub, looks_like_hub_id
from longctx.tokenizers.base import FORMAT_VERSION, MANIFEST, Tokenizer
from longctx.tokenizers.chat import TEMPLATE_FILE
from longctx.tokenizers.huggingface import HuggingFaceTokenizer
from longctx.tokenizers.sentencepiece import MODEL_FILE, SentencePieceTokenizer
from longctx.tokenizers.tiktoken import NAMES, TiktokenTokenizer, is_ranks_file

_KINDS = {kind.kind: kind for kind in (HuggingFaceTokenizer, SentencePieceTokenizer, TiktokenTokenizer)}
_HF_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", TEMPLATE_FILE)
TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "merges.txt", MODEL_FILE, *_HF_SETTINGS)


def open_tokenizer(name: str, *, pad_to_multiple: int = 8, **options: Any) -> Tokenizer:
    """Open a file, a folder, a tiktoken encoding or a Hugging Face id, whichever `name` is."""
    path, tiktoken_options = Path(name).expanduser(), {"pad_to_multiple": pad_to_multiple, **options}
    if path.is_file():
        content = path.read_bytes()
        if is_ranks_file(content):
            return TiktokenTokenizer.from_ranks(content, tiktoken_options)
        if content.lstrip().startswith(b"{"):
            return HuggingFaceTokenizer({"tokenizer.json": content} | _read_present(path.parent, _HF_SETTINGS), options)
        return SentencePieceTokenizer({MODEL_FILE: content}, options)
    if not path.is_dir():
        if name in NAMES:
            return TiktokenTokenizer.from_name(name, tiktoken_options)
        if "/" not in name or not looks_like_hub_id(name):
            raise DataError(
                f"The tokenizer {name} is not a file, a folder, a hub id or a tiktoken name. {suggest(name, NAMES)}"
            )
        path = Hub().fetch(name, TOKENIZER_FILES)
    tokenizer = tokenizer_in(path, **options)
    if tokenizer is None:
        raise DataError(
            f"{name} holds no tokenizer: no tokenizer.json, tokenizer.model, or vocab.json with merges.txt."
        )
    return tokenizer


def tokenizer_in(folder: Path, **options: Any) -> Tokenizer | None:
    """The tokenizer of a checkpoint, ours or Hugging Face's, if it has one."""
    if (path := folder / MANIFEST).is_file():
        manifest = read_versioned(path, FORMAT_VERSION)
        with interpreting(path):
            files = _read_present(folder, plain_names(manifest["files"], path))
            if missing := set(manifest["files"]) - set(files):
                raise DataError(f"The tokenizer in {folder} lacks {abridge(missing)}. Copy the whole folder again.")
            return _KINDS[manifest["kind"]](files, manifest["options"] | options)
    files = _read_present(folder, TOKENIZER_FILES)
    with interpreting(folder / _HF_SETTINGS[0]):
        if "tokenizer.json" in files or {"vocab.json", "merges.txt"} <= set(files):
            return HuggingFaceTokenizer(files, options)
        return SentencePieceTokenizer(files, options) if MODEL_FILE in files else None


def _read_present(folder: Path, names: Iterable[str]) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}
