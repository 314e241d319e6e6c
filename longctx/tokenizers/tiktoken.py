"""tiktoken encodings, with the ids that YOCO gives them: four control tokens, then tiktoken's own ids plus four."""

import base64
import re
from collections.abc import Mapping
from typing import Any, AnyStr, Self

import tiktoken

from longctx.errors import DataError
from longctx.tokenizers.base import Tokenizer
from longctx.tokenizers.export import tiktoken_as_hf

RANKS_FILE = "tokenizer.tiktoken"
NAMES = ("bytes", "gpt2", "r50k_base", "p50k_base", "cl100k_base", "o200k_base")

_CONTROLS = ("<s>", "<pad>", "</s>", "<unk>")
_GPT2_PATTERN = r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"""
_CL100K_PATTERN = (
    r"""'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"""
    r""" ?[^\s\p{L}\p{N}]+[\r\n]*|\s+\z|\s*[\r\n]|\s+(?!\S)|\s"""
)
_CL100K_RANKS = 100_256
# A ranks file has neither the splitting pattern nor the special tokens. Its size tells which encoding it is.
_BY_SIZE: dict[int, tuple[str, dict[str, int]]] = {
    256: (r"[\s\S]", {}),
    50_256: (_GPT2_PATTERN, {"<|endoftext|>": 50_256}),
    50_280: (_GPT2_PATTERN, {"<|endoftext|>": 50_256}),
    _CL100K_RANKS: (
        _CL100K_PATTERN,
        {"<|endoftext|>": 100_257, "<|fim_prefix|>": 100_258, "<|fim_middle|>": 100_259, "<|fim_suffix|>": 100_260},
    ),
}
# YOCO adds these to cl100k_base, from id 100,264. They take the id of <|endofprompt|> too.
_MARKERS = (
    *("fim_prefix", "fim_middle", "fim_suffix", "fim_pad", "reponame", "filename", "gh_stars", "issue_start"),
    *("issue_comment", "issue_closed", "jupyter_start", "jupyter_text", "jupyter_code", "jupyter_output"),
    *("empty_output", "commit_before", "commit_msg", "commit_after"),
)


def is_ranks_file(content: bytes) -> bool:
    return re.match(rb"(\xef\xbb\xbf)?\s*[A-Za-z0-9+/]+=* \d+\s", content) is not None


class TiktokenTokenizer(Tokenizer):
    kind = "tiktoken"

    def __init__(self, files: Mapping[str, bytes], options: Mapping[str, Any]) -> None:
        super().__init__(files, options)
        self._ranks = _shifted(_parse_ranks(self.files[RANKS_FILE]))
        self._markers = _shifted(options["markers"])
        self._specials = {name: token for token, name in enumerate(_CONTROLS)} | _shifted(options["specials"])
        self._encoding = tiktoken.Encoding(
            "longctx",
            pat_str=options["pattern"],
            mergeable_ranks=self._ranks,
            special_tokens=self._specials | self._markers,
        )
        self._text_ids = {*self._ranks.values(), *self._markers.values()}
        self.vocab_size = self._encoding.n_vocab + -self._encoding.n_vocab % options["pad_to_multiple"]
        self.bos_id, self.pad_id, self.eos_id = 0, 1, 2
        self.starts_with_bos = bool(options.get("starts_with_bos"))

    @classmethod
    def from_ranks(
        cls, content: bytes, options: Mapping[str, Any], splitting: tuple[str, dict[str, int]] | None = None
    ) -> Self:
        ranks = _parse_ranks(content)
        if len(ranks) not in _BY_SIZE and splitting is None:
            raise DataError(
                f"A ranks file of {len(ranks):,} tokens is not gpt2, p50k_base or cl100k_base, so its "
                "splitting pattern is unknown. Give the encoding's name, or a Hugging Face tokenizer.json."
            )
        pattern, specials = _BY_SIZE.get(len(ranks)) or splitting or ("", {})
        markers = {f"<{name}>": 100_264 + i for i, name in enumerate(_MARKERS)} if len(ranks) == _CL100K_RANKS else {}
        return cls(
            {RANKS_FILE: _format_ranks(ranks)},
            {"pattern": pattern, "specials": specials, "markers": markers, **options},
        )

    @classmethod
    def from_name(cls, name: str, options: Mapping[str, Any]) -> Self:
        if name == "bytes":
            return cls.from_ranks(_format_ranks({bytes([byte]): byte for byte in range(256)}), options)
        try:
            encoding = tiktoken.get_encoding(name)
        except OSError as error:
            raise DataError(
                f"tiktoken could not download {name} ({type(error).__name__}). "
                f"Check the network, or give the path of {name}.tiktoken in place of the name."
            ) from error
        return cls.from_ranks(
            _format_ranks(encoding._mergeable_ranks), options, (encoding._pat_str, encoding._special_tokens)
        )

    def _encode(self, text: str, parse_special: bool) -> list[int]:
        allowed = {*self._markers, *(self._specials if parse_special else ())}
        try:
            return self._encoding.encode(text, allowed_special=allowed, disallowed_special=())
        except ValueError as error:  # its regex gives up on a run of about a million like characters
            raise DataError(
                f"tiktoken cannot split the text that starts {text[:60]!r}: {error}. Shorten its longest run."
            ) from error

    def _decode(self, ids: list[int]) -> str:
        return self._encoding.decode([token for token in ids if token in self._text_ids])

    def _raw_bytes(self, token: int) -> bytes:
        return self._encoding.decode_single_token_bytes(token)

    def _all_special(self) -> list[str]:
        return list(self._specials)

    def spelling(self, token: int) -> str:
        return self._encoding.decode([token])

    def hf_files(self) -> dict[str, bytes]:
        return tiktoken_as_hf(self, self.options["pattern"], self._ranks, self._specials, self._markers)


def _shifted(ids: Mapping[AnyStr, int]) -> dict[AnyStr, int]:
    return {key: token + len(_CONTROLS) for key, token in ids.items()}


def _parse_ranks(content: bytes) -> dict[bytes, int]:
    ranks = {}
    for number, line in enumerate(content.removeprefix(b"\xef\xbb\xbf").splitlines(), 1):
        try:
            if line.strip():
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True)] = int(rank)
        except ValueError as error:
            raise DataError(f"Line {number} of the ranks file is not `BASE64 RANK`. Fetch the file again.") from error
    return ranks


def _format_ranks(ranks: Mapping[bytes, int]) -> bytes:
    return b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())
