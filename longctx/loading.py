"""From any MODEL to a module and its tokenizer."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial

import torch

from longctx.checkpoints.assembly import Assembly, assemble
from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.runs import RUNS, newest_run
from longctx.checkpoints.weights import LazyTensor
from longctx.config.compose import compose
from longctx.config.overrides import parse_overrides
from longctx.config.schema import Experiment
from longctx.data.corpus import tokenizer_for
from longctx.data.tokenizers import Tokenizer, open_tokenizer
from longctx.display.console import is_first_rank
from longctx.display.units import format_bytes
from longctx.errors import CheckpointError, ConfigError, ResourceError
from longctx.hardware import DTYPES, available_memory, pick_device
from longctx.models.base import LanguageModel
from longctx.models.beacon.config import with_beacons
from longctx.models.config import ModelConfig
from longctx.models.device_map import CPU, follow_layers, spread
from longctx.models.registry import initial_weight, materialize, parse_model_config, skeleton
from longctx.models.sparse.config import without_routers
from longctx.models.vocabulary import fit_to_tokenizer
from longctx.opening import ModelSource, open_checkpoint, open_with, without_weights
from longctx.sharding import ranks
from longctx.sharding.cuts import check_divides

log = logging.getLogger(__name__)


def load(source: ModelSource, overrides: Sequence[str] = (), *, device: str | torch.device = "cpu") -> LanguageModel:
    """Load a native checkpoint, a run folder, an adapter, a Hugging Face model or an original YOCO checkpoint.

    `overrides` are settings of `model.*` and `adapter.*`, as on the command line. The model is returned in eval mode.
    """
    return build(open_with(source, overrides), pick_device(device))


def load_tokenizer(source: ModelSource) -> Tokenizer:
    """Load the tokenizer of anything that `load` takes."""
    folder = without_weights(source)
    return open_tokenizer(str(folder)) if folder else open_checkpoint(source).tokenizer()


def build(checkpoint: Checkpoint, device: torch.device) -> LanguageModel:
    """On `device`, or under `model.device_map=auto` on all GPUs that there are."""
    assembly = assemble(_as_it_runs(checkpoint))
    model, sizes = assembly.model, assembly.sizes
    places = dict.fromkeys(sizes, device)
    if checkpoint.config.device_map == "auto":
        places = _spread_layers(assembly)
    for place in dict.fromkeys(places.values()):
        _check_fits(checkpoint, [size for name, size in sizes.items() if places[name] == place], place)
    for place in dict.fromkeys(places.values()):
        own = ((name, lazy.read()) for name, lazy in assembly.parameters.items() if places[name] == place)
        materialize(model, own, place)
    for name in assembly.four_bit:
        assembly.quantize(name, places[name])
    assembly.freeze()
    return model.eval()


def _as_it_runs(checkpoint: Checkpoint) -> Checkpoint:
    adapter, four_bit = checkpoint.adapter, checkpoint.config.load_in_4_bit
    if adapter is None or adapter.merge is False or (adapter.merge is None and four_bit):
        return checkpoint
    if four_bit:
        log.warning("The merged weights are rounded to four bits again, which loses much of the adapter.")
    return checkpoint.merged().with_settings({"load_in_4_bit": four_bit})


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


def build_on_ranks(checkpoint: Checkpoint, device: str, *, parts: int = 1, copies: int = 1) -> LanguageModel:
    """Start as many ranks as it takes to hold the model in `parts`, or to hold `copies` of it."""
    if parts > 1 and copies > 1:
        raise ConfigError("--world-size splits the model and --devices splits the text. Use one of them.")
    if parts * copies > 1 and checkpoint.config.device_map != "none":
        raise ConfigError("model.device_map spreads the model within one process. Drop --world-size and --devices.")
    if parts > 1:
        checkpoint = _as_it_runs(checkpoint)
        if checkpoint.adapter is not None or checkpoint.config.load_in_4_bit:
            raise ConfigError(
                "--world-size splits plain weights only. Use model.device_map=auto, or else "
                "model.load_in_4_bit=false, and leave an adapter to be merged."
            )
    check_divides(skeleton(checkpoint.config), parts, "Use one of them as --world-size.")
    first = pick_device(device)
    if parts * copies > 1 and is_first_rank():  # CPU ranks share one memory
        sizes = list(assemble(_as_it_runs(checkpoint)).sizes.values())
        _check_fits(checkpoint, sizes, first, copies if first.type == "cpu" else 1 / parts)
    own = ranks.launch(device, parts * copies)
    ranks.check_same_model(checkpoint.name)
    if parts == 1:
        return ranks.on_every_rank(lambda: build(checkpoint, own))
    from longctx.sharding.parallelize import for_inference  # DTensor and FSDP are slow to import

    return ranks.on_every_rank(lambda: for_inference(checkpoint, own))


def _check_fits(checkpoint: Checkpoint, sizes: Sequence[int], device: torch.device, share: float = 1) -> None:
    needed, available = share * sum(sizes) + max(sizes), available_memory(device)  # each tensor is copied as it is read
    if needed > available:
        wide = any(lazy.dtype.itemsize > 2 for lazy in checkpoint.merged().weights.values())
        raise ResourceError(
            f"Loading {checkpoint.name} needs {format_bytes(needed)} of memory, and {format_bytes(available)} is "
            f"available on {device}. Use a smaller model{', or halve this one with model.dtype=bf16' if wide else ''}"
            f"{'.' if checkpoint.config.load_in_4_bit else ', or set model.load_in_4_bit=true.'}"
        )


def starting_point(experiment: Experiment, tokenizer: Tokenizer | None = None) -> Checkpoint:
    """The model that an experiment starts from: its `checkpoint`, or its preset with seeded random weights."""
    if experiment.checkpoint is not None:
        overrides = [] if experiment.tokenizer.path is None else [f"tokenizer.path={experiment.tokenizer.path}"]
        start = open_with(experiment.checkpoint, overrides)
        if start.adapter is not None and start.config.load_in_4_bit:
            log.warning(
                "This starts from the adapter and its rounded base. For the exact base, "
                "first convert %s with model.load_in_4_bit=false.",
                start.name,
            )
        start = start.merged()
        if experiment.task.name == "routers" and start.config.decodes_sparsely:
            log.warning("The routers of %s, and their settings, give way to new ones.", start.name)
            start = start.with_settings({"sparse": None})
        start = start.with_settings(experiment.model)
        return start.with_config(with_beacons(start.config)) if experiment.task.name == "beacon" else start
    config = parse_model_config(experiment.model).with_defaults(max_position_embeddings=experiment.longest_seq_len)
    tokenizer = tokenizer or tokenizer_for(experiment.tokenizer, experiment.data)
    return untrained(fit_to_tokenizer(without_routers(config), tokenizer), experiment.seed, tokenizer)


def untrained(config: ModelConfig, seed: int, tokenizer: Tokenizer | None = None) -> Checkpoint:
    """Its weights are drawn as they are read, so it can be saved without ever being held whole."""
    model, dtype = skeleton(config), DTYPES.get(config.dtype, torch.float32)
    weights = {
        name: LazyTensor(tuple(parameter.shape), dtype, partial(initial_weight, model, name, seed))
        for name, parameter in model.named_parameters()
    }
    return Checkpoint(f"an untrained {config.family} model", config, weights, lambda: tokenizer)


def select(checkpoint: str | None, overrides: Sequence[str]) -> Checkpoint:
    """The model that a command works on: --checkpoint, or an untrained preset, or else the newest run."""
    parsed = parse_overrides(overrides)
    if checkpoint is None and any(override.key in ("model", "experiment", "checkpoint") for override in parsed):
        chosen = starting_point(compose(parsed))
        log.info("Using %s", chosen.name)
        return chosen
    if checkpoint is None:
        if (run := newest_run()) is None:
            raise CheckpointError(
                f"No model was named, and {RUNS}/ has no run with a checkpoint. Pass --checkpoint with a folder or a "
                "Hugging Face id, or train a model with `longctx train`."
            )
        checkpoint = str(run.folder)
        log.info("Using the newest run, %s", checkpoint)
    return open_with(checkpoint, overrides)
