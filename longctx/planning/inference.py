"""The memory of a process that holds a model for inference, and of `serve` in particular."""

import torch

from longctx.cache.snapshots import even_snapshots, snapshot_lengths
from longctx.config.serving import CACHE_MEMORY, PREFILL_CHUNK_SIZE
from longctx.display.units import format_bytes, parse_bytes
from longctx.errors import ResourceError
from longctx.models.base import LanguageModel
from longctx.models.config import ModelConfig
from longctx.models.registry import meta_model
from longctx.planning.work import CUDA_RUNTIME_BYTES, cache_bytes, weight_bytes
from longctx.system.hardware import DTYPES, available_memory

# On a CPU: Python, PyTorch, Numba and the HTTP server.
_RUNTIME_BYTES = {"cpu": 420 * 2**20, "cuda": CUDA_RUNTIME_BYTES}
_REPLY_TOKENS = 256  # most replies are shorter
_SNAPSHOTS_IN_A_CHAT = 3  # at the ends of its messages and of the reply
# A layer's activations, and the freed ones of the layers before it that the allocator has kept.
_LAYERS_OF_ACTIVATIONS = 3


def inference_dtype(config: ModelConfig, weights: torch.dtype, device: torch.device) -> torch.dtype:
    return DTYPES.get(config.compute_dtype, torch.float32 if device.type == "cpu" else weights)


def serving_memory(
    model: LanguageModel, weights: torch.dtype, context: int, requests: int, device: torch.device
) -> dict[str, int]:
    """Peak bytes, by use, of a server that answers `requests` different prompts of `context` tokens at once."""
    dtype, on_cpu = inference_dtype(model.config, weights, device), device.type == "cpu"
    size, row = model.cache_size(context, dtype), cache_bytes(model, context + _REPLY_TOKENS, dtype)
    # The prefix cache shares a running request's history, and adds its snapshots.
    snapshots = snapshot_lengths(0, context, 0, (), even_snapshots(size, parse_bytes(CACHE_MEMORY)))
    kept = (len(list(snapshots)) + _SNAPSHOTS_IN_A_CHAT) * (size.in_windows + size.in_states)
    chunk = context if model.config.depends_on_call_length else min(context, PREFILL_CHUNK_SIZE)
    memory = {
        "weights": weight_bytes(model, weights),
        "caches": row * requests,
        "prefix_cache": min(requests * kept, parse_bytes(CACHE_MEMORY)) * on_cpu,
        "activations": prefill_bytes(model, chunk, weights, dtype),
    }
    return with_loading(memory, model, weights, device) | {"runtime": _RUNTIME_BYTES[device.type]}


def prefill_bytes(model: LanguageModel, tokens: int, weights: torch.dtype, dtype: torch.dtype) -> int:
    """What reading a chunk holds besides the cache: activations, and a matrix in the dtype of the arithmetic."""
    matrices = (each.numel() for layer in model.layers_in_order() for each in layer.parameters())
    widened = max(matrices) * (weights != dtype and not model.config.is_quantized)
    return (_LAYERS_OF_ACTIVATIONS * tokens * max(model.costs(tokens).activations) + widened) * dtype.itemsize


def with_loading(
    memory: dict[str, int], model: LanguageModel, stored: torch.dtype, device: torch.device
) -> dict[str, int]:
    """Add what loading takes beyond the rest: on a CPU, the largest tensor is mapped while it is copied."""
    largest = max(each.numel() for each in model.parameters()) * stored.itemsize * (device.type == "cpu")
    return memory | {"loading": max(memory["weights"] + largest - sum(memory.values()), 0)}


def check_cache_fits(config: ModelConfig, context: int, rows: int, device: torch.device, ranks: int = 1) -> None:
    """Refuse a length or a batch whose cache alone, even in half precision, would not fit on `ranks` devices."""
    row = cache_bytes(meta_model(config), context, torch.bfloat16) + context * torch.int64.itemsize  # and its ids
    needed, available = rows * row, ranks * available_memory(device)
    if needed > available:
        raise ResourceError(
            f"A cache of {rows:,} x {context:,} tokens needs at least {format_bytes(needed)} of memory, and "
            f"{format_bytes(available)} is available on {device}. Lower the length or the batch size."
        )
