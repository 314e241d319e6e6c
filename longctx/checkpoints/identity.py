"""The one identity of a model: all that its cache of a text depends on."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import xxhash
from torch import Tensor

from longctx.checkpoints.weights import tensor_bytes
from longctx.models.base import LanguageModel
from longctx.models.lora import lora_modules
from longctx.system.hardware import DTYPE_NAMES
from longctx.system.imports import source_of

Identity = dict[str, Any]


def identity(model: LanguageModel) -> Identity:
    """Return the model's settings and a digest of its weights, as JSON values.

    Settings at their defaults are left out, so that a release which adds one keeps the identity.
    """
    config = model.config
    settings = config.model_dump(mode="json", exclude_defaults=True, serialize_as_any=True)
    settings = {name: value for name, value in settings.items() if name not in config.RUNTIME_KEYS}
    if scalings := [module.scaling["default"] for module in lora_modules(model).values()]:
        settings["lora_alpha"] = digest((), scalings)
    if config.sparse_attention:
        settings |= {"sparse_attention": True, "attention_threshold": config.attention_threshold}
    if eviction := config.resolved_eviction:
        settings["eviction"] = eviction.to_dict() | eviction.schedule._asdict()
    if paths := config.import_paths.values():  # results must not outlive an edit of the user's code
        settings["code"] = digest((), list(map(source_of, paths)))
    dtypes = {"cache_dtype": config.resolved_cache_dtype, "compute_dtype": DTYPE_NAMES[model.compute_dtype]}
    return settings | dtypes | {"family": config.family, "weights": digest(sorted(model.state_dict().items()))}


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Return the names of the entries in which two identities differ."""
    return sorted(name for name in first.keys() | second.keys() if first.get(name) != second.get(name))


def digest(tensors: Iterable[tuple[str, Tensor]], values: object = None) -> str:
    """Return a hash of any JSON `values`, and of each tensor's name, dtype, shape and bytes."""
    hashed = xxhash.xxh3_128(json.dumps(values, sort_keys=True).encode())
    for name, tensor in tensors:
        hashed.update(json.dumps([name, str(tensor.dtype), tensor.shape]).encode())
        hashed.update(tensor_bytes(tensor))
    return hashed.hexdigest()
