"""`--fast`: the best measured trade of accuracy for speed, for a model on a device."""

import logging
from collections.abc import Sequence

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.config.overrides import parse_overrides
from longctx.models.llama.beacon_config import beacon_of
from longctx.system.hardware import pick_device

log = logging.getLogger(__name__)

SPECULATION = "model.speculation=ngram"  # the one setting on which a KV cache does not depend
# Whoever sets the first has chosen the second too.
_IMPLIED = {"model.dtype": "model.quantization", "model.load_in_4_bit": "model.quantization"}


def fast_overrides(
    checkpoint: Checkpoint, overrides: Sequence[str], device: str, world_size: int = 1, *, has_cache: bool = False
) -> list[str]:
    """Return what `--fast` adds to the user's `overrides`, which `checkpoint` has already, and announce it.

    With `has_cache`, the overrides are those that filled a saved cache, and that must still fit.
    """
    given = {_IMPLIED.get(key, key) for key, _ in parse_overrides(overrides)}
    kind = pick_device(device).type
    settings = _on_a_cpu(checkpoint, world_size) if kind == "cpu" else {}
    added = [text for text, suits in settings.items() if suits and text.partition("=")[0] not in given]
    added = [text for text in added if text == SPECULATION or not has_cache]
    if added:
        log.info("--fast sets %s. --exact runs the model as it is stored.", " ".join(added))
    else:
        log.info("--fast has nothing to add for %s on %s.", checkpoint.name, kind)
    return added


def _on_a_cpu(checkpoint: Checkpoint, world_size: int) -> dict[str, bool]:
    """Each setting, and whether it suits the model."""
    config = checkpoint.config
    # Ranks split only plain weights. An adapter would run beside rounded ones, and outside the fused kernel.
    has_plain_weights = not config.is_quantized and checkpoint.adapter is None
    return {
        "model.quantization=int8": has_plain_weights and world_size == 1,
        "model.cache_dtype=int8": config.resolved_cache_dtype == "auto",
        "model.sparse_attention=true": not (config.sparse_attention or config.chooses_keys or beacon_of(config)),
        SPECULATION: config.can_speculate,
    }
