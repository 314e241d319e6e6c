"""Asking transformers what a folder's tokenizer is. Each answer is kept, so only a first start imports it."""

import hashlib
import json
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from longctx.errors import DataError, LongctxError
from longctx.files import cache_root, make_private_folder, write_text
from longctx.tokenizers.settings import SETTINGS_FILE

log = logging.getLogger(__name__)

GENERIC = "TokenizersBackend"  # the class that takes a tokenizer.json as it is


class Resolved(NamedTuple):
    backend: str  # a tokenizer.json, after all that the class does to the files
    special_tokens: dict[str, str]


def class_for(files: Mapping[str, bytes], named: str | None, model_type: str | None) -> str | None:
    """Return the class that `AutoTokenizer` chooses. None takes the files as they are.

    `named` is the class that the files name, if any. It holds even for qwen2, where transformers would impose its own.
    """

    def choose(transformers: Any, folder: Path) -> str | None:
        is_known = model_type in transformers.CONFIG_MAPPING
        if not (_tokenizer_class(transformers, named) if named else is_known):
            return None
        if is_known and not (named and model_type == "qwen2"):
            (folder / "config.json").write_text(json.dumps({"model_type": model_type, "tokenizer_class": named}))
        return type(transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)).__name__

    chosen = _kept(files, ["class", named, model_type], choose) if named or model_type else None
    if named and not chosen:
        log.warning("The tokenizer's class %s is unknown here, so its files are taken as they are.", named)
    return chosen if named or chosen != GENERIC else None


def resolve(files: Mapping[str, bytes], class_name: str, **options: Any) -> Resolved:
    """Return what this class of transformers makes of the files."""

    def load(transformers: Any, folder: Path) -> Resolved:
        if (kind := _tokenizer_class(transformers, class_name)) is None:
            raise ValueError(f"transformers has no tokenizer class {class_name}")
        tokenizer = kind.from_pretrained(folder, **options)
        return Resolved(tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map)

    return Resolved(*_kept(files, ["tokenizer", class_name, options], load))


def _tokenizer_class(transformers: Any, name: str) -> Any:
    kind = getattr(transformers, name.removesuffix("Fast").replace("PreTrainedTokenizer", GENERIC), None)
    return kind if isinstance(kind, type) and issubclass(kind, transformers.TokenizersBackend) else None


def _kept(files: Mapping[str, bytes], question: list[Any], ask: Callable[[Any, Path], Any]) -> Any:
    """Return the kept answer, or ask with the files in a folder of their own. A damaged answer is made again."""
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    key = json.dumps([version("transformers"), digests, question], sort_keys=True)
    path = cache_root() / "tokenizers" / hashlib.sha256(key.encode()).hexdigest()[:32]
    with suppress(OSError):
        checksum, _, content = path.read_bytes().partition(b"\n")
        if checksum == hashlib.sha256(content).hexdigest().encode():
            return json.loads(content)
    import transformers

    with TemporaryDirectory(prefix="longctx-tokenizer-") as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        if SETTINGS_FILE in files:  # it may come from anyone, and must name no code and no file outside its folder
            settings = json.loads(files[SETTINGS_FILE]).items()
            safe = {name: x for name, x in settings if not name.endswith(("auto_map", "_file", "_files"))}
            Path(folder, SETTINGS_FILE).write_text(json.dumps(safe))
        try:
            answer = json.dumps(ask(transformers, Path(folder)))
        except Exception as error:  # neither library raises anything narrower
            raise DataError(f"The tokenizer's files cannot be read ({error}). Fetch them again.") from error
    with suppress(OSError, LongctxError):  # without a cache folder, the next start asks again
        make_private_folder(path.parent)
        write_text(path, f"{hashlib.sha256(answer.encode()).hexdigest()}\n{answer}")
    return json.loads(answer)
