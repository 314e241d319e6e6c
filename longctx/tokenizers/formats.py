"""Finding out which tokenizer a name, a file or a folder holds."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from longctx.errors import CheckpointError, DataError, abridge, suggest
from longctx.files import interpreting, plain_names, read_json_object, read_text, read_versioned
from longctx.files.hub import Hub, looks_like_hub_id
from longctx.tokenizers.base import FORMAT_VERSION, MANIFEST, Tokenizer
from longctx.tokenizers.chat import TEMPLATE_FILE
from longctx.tokenizers.huggingface import HuggingFaceTokenizer
from longctx.tokenizers.resolving import class_for
from longctx.tokenizers.sentencepiece import SentencePieceTokenizer
from longctx.tokenizers.settings import CLASS_OPTION, MODEL_FILE, SETTINGS_FILE, TokenizerSettings
from longctx.tokenizers.tiktoken import NAMES, TiktokenTokenizer, is_ranks_file

_KINDS = {kind.kind: kind for kind in (HuggingFaceTokenizer, SentencePieceTokenizer, TiktokenTokenizer)}
_HF_SETTINGS = (SETTINGS_FILE, "special_tokens_map.json", "added_tokens.json", TEMPLATE_FILE)
_OLDER_FILES = ("vocab.json", "merges.txt", MODEL_FILE)  # a tokenizer.json holds all that these do
_FILES = ("tokenizer.json", *_OLDER_FILES, *_HF_SETTINGS)
_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"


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
        path = fetch_with_tokenizer(Hub(), name, ["config.json"])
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
    files = _read_present(folder, _FILES)
    has_vocabulary = "tokenizer.json" in files or {"vocab.json", "merges.txt"} <= set(files)
    if not has_vocabulary and MODEL_FILE not in files:
        return None
    with interpreting(folder / SETTINGS_FILE):
        if (folder / _TOOL_TEMPLATE).is_file():
            files = _with_tool_template(files, read_text(folder / _TOOL_TEMPLATE))
        model_config = read_json_object(folder / "config.json") if (folder / "config.json").is_file() else {}
        named = TokenizerSettings(files).values.get("tokenizer_class") or model_config.get("tokenizer_class")
        if class_name := class_for(files, named, model_config.get("model_type")):
            return HuggingFaceTokenizer(files, options | {CLASS_OPTION: class_name})
        return (HuggingFaceTokenizer if has_vocabulary else SentencePieceTokenizer)(files, options)


def fetch_with_tokenizer(hub: Hub, repo: str, names: Sequence[str], spare: Sequence[str] = ()) -> Path:
    """Fetch a repository's tokenizer and these files. Offline, the cache may lack the `spare` ones."""
    needed = [*names, "tokenizer.json", *_HF_SETTINGS, _TOOL_TEMPLATE]
    try:
        return hub.fetch(repo, [*needed, *_OLDER_FILES, *spare])
    except CheckpointError:
        with suppress(CheckpointError):
            folder = hub.fetch(repo, needed)
            if any((folder / name).is_file() for name in ("tokenizer.json", *_OLDER_FILES)):
                return folder
        raise


def _with_tool_template(files: dict[str, bytes], template: str) -> dict[str, bytes]:
    """A stored tokenizer has no subfolders, so both templates go into its settings."""
    others = {name: content for name, content in files.items() if name != TEMPLATE_FILE}
    templates = {"tool_use": template} | ({"default": files[TEMPLATE_FILE].decode()} if TEMPLATE_FILE in files else {})
    listed = [{"name": name, "template": text} for name, text in templates.items()]
    settings = TokenizerSettings(files).read_json(SETTINGS_FILE) | {"chat_template": listed}
    return others | {SETTINGS_FILE: json.dumps(settings, indent=2).encode()}


def _read_present(folder: Path, names: Iterable[str]) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}
