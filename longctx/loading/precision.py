"""The dtype in which the commands run a model on a GPU."""

import logging
from dataclasses import replace
from pathlib import Path

import torch

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.native import CONFIG_FILE
from longctx.files import read_json_object
from longctx.loading.modules import with_adapter_resolved
from longctx.loading.sources import is_remote
from longctx.system.hardware import has_fast_bf16

log = logging.getLogger(__name__)


def in_device_precision(checkpoint: Checkpoint, device: torch.device) -> Checkpoint:
    """Narrow to bf16 what is fp32 only because training and merging store that. A GPU has no flash kernel for fp32.

    A Hugging Face model keeps its publisher's dtype, and so does any model whose dtypes the user has set.
    """
    config = checkpoint.config
    if device.type != "cuda" or (config.dtype, config.compute_dtype) != ("auto", "auto") or not has_fast_bf16(device):
        return checkpoint
    if checkpoint.adapter is None and _is_hugging_face(checkpoint.name):
        return checkpoint
    if (resolved := with_adapter_resolved(checkpoint)).dtype != torch.float32:
        return resolved
    log.info("%s runs in bf16 on the GPU. model.dtype=fp32 keeps it as it is stored.", checkpoint.name)
    if config.is_quantized:  # its matrices are quantized from the exact weights
        return replace(resolved, config=resolved.config.replace(compute_dtype="bf16"))
    return resolved.with_settings({"dtype": "bf16"})


def _is_hugging_face(name: str) -> bool:
    file = Path(name) / CONFIG_FILE
    return is_remote(name) or (file.is_file() and "format_version" not in read_json_object(file))
