"""All that reads an older stored format. Nothing here is used for what this version writes.

Version 1 of saved caches, prefix folders, trial logs and `compress`'s measurements names a model by a checksum that
ignores the order of nearby bytes. It stores keys and values token by token, and sinks and windows in a ring.
"""

import hashlib
import json
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from longctx.cache import KVCache, LayerCache, SequenceState
from longctx.cache.layer import below
from longctx.checkpoints.cache_file import HEADER, damaged
from longctx.checkpoints.identity import differences
from longctx.checkpoints.weights import read_metadata
from longctx.errors import CheckpointError, ConfigError
from longctx.kernels.pages import page_start
from longctx.models.base import LanguageModel
from longctx.models.beacon.cache import BeaconCache
from longctx.models.lora import lora_modules
from longctx.models.registry import parse_model_config
from longctx.system.hardware import DTYPE_NAMES

_PREFIX_HEADER = "longctx_prefix"
_NF4_SCALES = (".absmax", ".nested_absmax", ".absmax_offset")
_NOT_SETTINGS = ("compute_dtype", "cache_dtype", "weights")
_NOT_ALWAYS_KEPT = ("nf4_scales", "lora_alpha")
# The settings of the release that wrote version 1 of the measurements, where their defaults are not None.
_MEASURED_SETTINGS = (
    *("family", "tie_embeddings", "eos_token_ids", "norm_eps", "qkv_bias", "out_bias", "mlp_bias", "qk_norm"),
    *("first_window_layer", "activation", "post_norms", "unit_offset_norms", "scale_embeddings", "rope_theta"),
    *("layers_without_rope", "partial_rotary_factor", "rope_factor", "rope_beta_fast", "rope_beta_slow"),
    *("rope_truncate", "rope_low_freq_factor", "rope_high_freq_factor"),
)
_INCLUDED_FACTOR = "rope_included_factor"  # newer, and without effect on what a model computes
_GEMMA_3 = {"hf_model_type": "gemma3_text", "max_position_embeddings": 131_072, "rope_factor": 8}
_SUMMED_TOGETHER = 256


def checkpoint_header(header: dict[str, Any]) -> dict[str, Any]:
    """Complete the header of a checkpoint or an adapter. The earliest kept no checksums."""
    # Nor did they say that Gemma 3's length includes its factor.
    if isinstance(model := header.get("model"), dict) and _GEMMA_3.items() <= model.items():
        header = header | {"model": {_INCLUDED_FACTOR: model["rope_factor"]} | model}
    return {"checksums": None} | header


# The identity of a model.


def identity_v1(model: LanguageModel) -> dict[str, Any]:
    settings = {name: value for name, value in model.config.stored().items() if value is not None}
    settings.pop(_INCLUDED_FACTOR, None)
    if model.config.cache_dtype != "auto":
        settings["cache_dtype"] = model.config.cache_dtype
    if model.config.sparse_attention:  # whatever has this identity was read densely
        settings["sparse_attention"] = True
    if model.config.resolved_eviction:  # and kept every token
        settings["eviction"] = model.config.resolved_eviction.to_dict()
    weights = model.state_dict()
    if scales := {name: weights.pop(name) for name in list(weights) if name.endswith(_NF4_SCALES)}:
        settings["nf4_scales"] = _checksum(scales)
    if scaling := [module.scaling["default"] for module in lora_modules(model).values()]:
        settings["lora_alpha"] = zlib.crc32(json.dumps(scaling).encode())
    return settings | {"compute_dtype": DTYPE_NAMES[model.compute_dtype], "weights": _checksum(weights)}


def differences_v1(stored: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Return the entries in which two identities differ. A setting that is newer than `stored` has its default."""
    settings = {name: value for name, value in stored.items() if name not in (*_NOT_SETTINGS, *_NOT_ALWAYS_KEPT)}
    now = {name: value for name, value in now.items() if name in stored or name not in _NOT_ALWAYS_KEPT}
    with suppress(ConfigError):  # then it is another model, and the comparison says how
        stored = parse_model_config(settings).stored() | {name: stored[name] for name in stored.keys() - settings}
    return differences(stored, now)


def is_same_model_v1(stored: Sequence[Mapping[str, Any]], now: Sequence[Mapping[str, Any]]) -> bool:
    """Compare the identities of each rank's part of a model, as a trial log has them."""
    return len(stored) == len(now) and not any(map(differences_v1, stored, now))


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    crc = 0
    for _, tensor in sorted(tensors.items()):
        data = tensor.contiguous().view(-1).view(torch.uint8)
        whole = len(data) - len(data) % (8 * _SUMMED_TOGETHER)
        body = data[:whole].clone() if data.storage_offset() % 8 else data[:whole]
        for part in (body.view(torch.int64).view(-1, _SUMMED_TOGETHER).sum(1), data[whole:]):
            crc = zlib.crc32(part.cpu().numpy().data, crc)
    return crc


def _shapes(tensors: Mapping[str, Tensor]) -> list[tuple[str, str, list[int]]]:
    return sorted((name, str(x.dtype), list(x.shape)) for name, x in tensors.items())


class MeasurementsV1:
    """The files of `compress`, each named after all that it depends on."""

    def __init__(self, model: LanguageModel) -> None:
        newer = model.config.stored().keys() - {*_MEASURED_SETTINGS, *model.config.changed()}
        self._identity = {name: value for name, value in identity_v1(model).items() if name not in newer}

    def read(self, folder: Path, key: Sequence[object]) -> dict[str, Tensor] | None:
        name = hashlib.sha256(json.dumps([1, self._identity, *key], sort_keys=True).encode()).hexdigest()[:32]
        with suppress(CheckpointError):
            path = folder / f"{name}.safetensors"
            if read_metadata(path).get("checksum") == str(_checksum(tensors := load_file(path))):
                return tensors
        return None


# Caches.


def saved_cache_v1(model: LanguageModel, path: Path) -> dict[str, Tensor]:
    """Return the file's tensors as `Cache.load_state_dict` takes them."""
    header, tensors = json.loads(read_metadata(path)[HEADER]), load_file(path)
    of_header = zlib.crc32(json.dumps([_shapes(tensors), header["notes"]]).encode())
    if _checksum(tensors) != header["checksum"] or header.get("header_checksum", of_header) != of_header:
        raise damaged(path)
    state = {name: tensors[name] for name in ("lengths", "positions", "documents")}
    for index, layer in enumerate(model.new_sequence().layers):
        stored = below(tensors, f"layers.{index}.")
        for row, length in enumerate(state["positions"].tolist()):
            held = {name.removesuffix("s"): stored[name][row] for name in stored.keys() & {"ring", "state", "cursors"}}
            if "keys" in stored:
                held["entries"] = torch.stack([stored["keys"][row], stored["values"][row]], 1)[: stored["lengths"][row]]
            if length:
                state |= {f"rows.{row}.layers.{index}.{name}": x for name, x in _paged(layer, held, length).items()}
    return state


def _paged(layer: LayerCache, held: Mapping[str, Tensor], length: int) -> dict[str, Tensor]:
    """Convert what one layer holds of a sequence whose open document has `length` tokens."""
    if not isinstance(layer, KVCache):
        return dict(held)
    if isinstance(layer, BeaconCache):
        return {"memory": held["entries"].movedim(0, 2)}
    parts = {}
    for _, window, sinks in layer.groups:
        if window is None:
            parts["entries"] = held["entries"][-length:].movedim(0, 2)
        elif "ring" not in held:
            seen = held["entries"][-min(length, window) :].movedim(0, 2)
            parts["window"] = F.pad(seen, (0, 0, length - seen.shape[2] - page_start(length - seen.shape[2]), 0))
        else:  # a slot that has left the window gets whatever took its place in the ring, and is never read
            positions = torch.arange(start := page_start(max(length - window, 0)), length)
            parts["window"] = held["ring"][
                :, :, positions.where(positions < sinks, sinks + (positions - sinks) % window)
            ]
            parts |= {"sinks": held["ring"][:, :, :sinks]} if start and sinks else {}
    return parts


class _PrefixFile(NamedTuple):
    path: Path
    start: int
    tokens: NDArray[np.int32]  # none in a snapshot
    checksum: int


class PrefixesV1:
    """The older files of a prefix folder. Each is found by a digest of the model and of all the tokens before it."""

    def __init__(self, model: LanguageModel) -> None:
        self._model, self._starts = model, set[int]()
        self._files: defaultdict[tuple[str, tuple[int, ...]], list[_PrefixFile]] = defaultdict(list)

    def adopt(self, path: Path) -> bool:
        """Index the file, and return whether it is an entry of this format."""
        with suppress(OSError, SafetensorError, ValueError, LookupError, TypeError), safe_open(path, "np") as file:
            header, tokens = json.loads((file.metadata() or {})[_PREFIX_HEADER]), file.get_tensor("tokens")
            if hashlib.sha256(str(header["prefix"]).encode() + tokens.tobytes()).hexdigest()[:32] == path.stem:
                entry = _PrefixFile(path, int(header["start"]), tokens, header["checksum"])
                self._files[header["prefix"], tuple(tokens[:1])].append(entry)
                self._starts.add(entry.start)
                return True
        return False

    def find(self, tokens: NDArray[np.int32], salt: int, beyond: int, *, snapshots: bool) -> SequenceState | None:
        """Return the state after as many of `tokens` as can be restored, if those are more than `beyond`."""
        blocks, taken, reach = list[_PrefixFile](), dict[int, _PrefixFile](), 0
        for start, prefix in self._digests(tokens, salt):
            if start > reach:
                break
            taken.update((start, entry) for entry in self._files.get((prefix, ()), ()) if entry.path.exists())
            for entry in self._files.get((prefix, tuple(tokens[start : start + 1])), ()):
                same = entry.tokens[: len(tokens) - start] == tokens[start : start + len(entry.tokens)]
                if (stop := start + int(same.cumprod().sum())) > reach and entry.path.exists():
                    blocks, reach = [*blocks, entry], stop
        if (length := max(taken, default=0) if snapshots else reach) <= beyond:
            return None
        history, snapshot = list[dict[str, Tensor]](), self._read(taken[length]) if snapshots else {}
        blocks = [block for block in blocks if block.start < length]
        for block, stop in zip(blocks, [*(each.start for each in blocks[1:]), length], strict=True):
            if (tensors := self._read(block)) is None:
                return None
            history.append({name: x[: stop - block.start] for name, x in tensors.items()})
        if snapshot is None:
            return None
        held = snapshot | {name: torch.cat([part[name] for part in history]) for name in history[0]}
        parts = {}
        for index, layer in enumerate((sequence := self._model.new_sequence()).layers):
            for name, x in _paged(layer, below(held, f"layers.{index}."), length).items():
                parts[f"layers.{index}.{name}"] = [x.clone(memory_format=torch.contiguous_format)]
        sequence.load(SequenceState(length, {}, parts))
        return sequence.state()

    def _digests(self, tokens: NDArray[np.int32], salt: int) -> Iterator[tuple[int, str]]:
        if self._starts:
            hashed, done = hashlib.sha256(json.dumps([1, self._identity, salt]).encode()), 0
            for start in filter(self._starts.__contains__, range(len(tokens) + 1)):
                hashed.update(tokens[done : (done := start)].data)
                yield start, hashed.hexdigest()

    @cached_property
    def _identity(self) -> str:
        model = self._model
        settings = model.config.model_dump(mode="json", exclude_defaults=True, serialize_as_any=True)
        settings.pop(_INCLUDED_FACTOR, None)
        scales = {name: module.scaling for name, module in lora_modules(model).items()}
        return json.dumps([settings, scales, str(model.compute_dtype), _checksum(model.state_dict())], sort_keys=True)

    def _read(self, entry: _PrefixFile) -> dict[str, Tensor] | None:
        """Return None, and forget the entry, if it is damaged."""
        with suppress(OSError, SafetensorError):
            tensors = {name: x for name, x in load_file(entry.path).items() if name != "tokens"}
            described = json.dumps([entry.path.stem, entry.start, _shapes(tensors)])
            if zlib.crc32(described.encode(), _checksum(tensors)) == entry.checksum:
                return tensors
        for entries in self._files.values():
            entries[:] = [each for each in entries if each is not entry]
        return None
