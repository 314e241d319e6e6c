"""From a checkpoint to a module on one device, or with its layers on several."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence

import torch

from longctx.checkpoints.assembly import Assembly, assemble
from longctx.checkpoints.checkpoint import Checkpoint
from longctx.display.progress import progress_bar
from longctx.display.units import format_bytes
from longctx.errors import ResourceError
from longctx.loading.sources import ModelSource, open_with
from longctx.models.base import LanguageModel
from longctx.models.device_map import CPU, follow_layers, spread
from longctx.models.registry import materialize
from longctx.system.hardware import available_memory, pick_device
from longctx.system.imports import model_values, naming

log = logging.getLogger(__name__)


def load(
    source: ModelSource, overrides: Sequence[str] = (), *, device: str | torch.device = "cpu", trust_code: bool = False
) -> LanguageModel:
    """Load a model, in eval mode.

    Args:
        source: a native checkpoint, a run or shard folder, an adapter, a Hugging Face id or folder, or a checkpoint of
            the YOCO authors' code.
        overrides: settings of `model.*` and `adapter.*`, as on the command line.
        device: "cpu", "cuda", "cuda:N", "mps" or "auto".
        trust_code: import the classes that the model's files name. Those in `overrides` need no trust.
    """
    with naming(model_values(overrides), trust_code=trust_code):
        return build(open_with(source, overrides), pick_device(device))


def build(checkpoint: Checkpoint, device: torch.device) -> LanguageModel:
    """On `device`, or under `model.device_map=auto` on all GPUs that there are."""
    assembly = assemble(with_adapter_resolved(checkpoint))
    model, sizes = assembly.model, assembly.sizes
    places = dict.fromkeys(sizes, device)
    if checkpoint.config.device_map == "auto":
        places = _spread_layers(assembly)
    for place in dict.fromkeys(places.values()):
        check_fits(checkpoint, [size for name, size in sizes.items() if places[name] == place], place)
    with progress_bar("Loading", len(assembly.parameters) + len(assembly.quantized), unit="tensors") as advance:

        def read(place: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
            for name, lazy in assembly.parameters.items():
                if places[name] == place:
                    yield name, lazy.read()
                    advance(1)

        for place in dict.fromkeys(places.values()):
            materialize(model, read(place), place)
        for name in assembly.quantized:
            assembly.quantize(name, places[name])
            advance(1)
    assembly.freeze()
    return model.eval()


def with_adapter_resolved(checkpoint: Checkpoint) -> Checkpoint:
    """Merge the adapter into the weights, unless it has to run beside them."""
    adapter, config = checkpoint.adapter, checkpoint.config
    if adapter is None or adapter.merge is False or (adapter.merge is None and config.is_quantized):
        return checkpoint
    if config.is_quantized:
        log.warning("The merged weights are quantized again, which loses much of the adapter.")
    return checkpoint.merged().with_settings({"quantization": config.quantization})


def _spread_layers(assembly: Assembly) -> dict[str, torch.device]:
    """The device of each tensor. The model is made to follow."""
    model, sizes = assembly.model, assembly.sizes
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    paths = {module: path for path, module in model.named_modules()}
    layers = [[name for name in sizes if name.startswith(f"{paths[layer]}.")] for layer in model.layers_in_order()]
    layer_bytes = [sum(sizes[name] for name in names) for names in layers]
    free = {gpu: available_memory(gpu) for gpu in gpus}
    devices, home = spread(layer_bytes, sum(sizes.values()) - sum(layer_bytes), free), next(iter(gpus), CPU)
    log.info("Layers: %s", ", ".join(f"{count} on {device}" for device, count in Counter(devices).items()))
    follow_layers(model, devices, home)
    return dict.fromkeys(sizes, home) | {
        name: device for names, device in zip(layers, devices, strict=True) for name in names
    }


def check_fits(checkpoint: Checkpoint, sizes: Sequence[int], device: torch.device, share: float = 1) -> None:
    needed, available = share * sum(sizes) + max(sizes), available_memory(device)  # each tensor is copied as it is read
    if needed > available:
        wide = any(lazy.dtype.itemsize > 2 for lazy in checkpoint.merged().weights.values())
        raise ResourceError(
            f"Loading {checkpoint.name} needs {format_bytes(needed)} of memory, and {format_bytes(available)} is "
            f"available on {device}. Use a smaller model{', or halve this one with model.dtype=bf16' if wide else ''}"
            f"{'.' if checkpoint.config.is_quantized else ', or set model.quantization=int4.'}"
        )
