"""From `model.self_mixer` and `model.sliding_window` to the mixer of a self-decoder layer."""

import inspect

import torch
from torch import Tensor

from longctx.errors import CodeError
from longctx.models.layers import Attention, GatedDeltaNet, Mamba2, Mixer, Part, RecurrenceSpec
from longctx.models.yoco.config import YocoConfig
from longctx.models.yoco.mixers import GatedRetention
from longctx.system.imports import import_named

# Both are their authors' defaults.
CONV_SIZE, MAMBA_EXPANSION = 4, 2


def self_mixer(config: YocoConfig) -> Part:
    dim, heads, width, backend = config.dim, config.n_self_heads, config.self_head_dim, config.backend
    match config.self_mixer:
        case "retention":
            return Attention(dim, config.window_spec, backend) if config.sliding_window else GatedRetention(config)
        case "gated_delta_net":
            return GatedDeltaNet(dim, RecurrenceSpec(heads, heads, width, width, CONV_SIZE), backend, config.norm_eps)
        case "mamba2":
            spec = RecurrenceSpec(MAMBA_EXPANSION * heads, 1, width, width, CONV_SIZE)
            return Mamba2(dim, spec, backend, config.norm_eps)
    return _own_mixer(config)


def as_constructed(config: YocoConfig, name: str, generator: torch.Generator) -> Tensor:
    """Return a parameter of the user's mixer as its constructor draws it, from the seed of `generator`."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.set_state(generator.get_state())
        return _own_mixer(config).get_parameter(name).detach()


def _own_mixer(config: YocoConfig) -> Mixer:
    named = f"model.self_mixer={config.self_mixer}"
    kind = import_named("model.self_mixer", config.self_mixer, Mixer)  # type: ignore[type-abstract]
    if inspect.isabstract(kind):
        raise CodeError(f"{named} has no method mix. Define mix(self, x, *state).")
    try:
        inspect.signature(kind).bind(config)
    except TypeError:
        raise CodeError(f"{named} cannot be built from the model's config. Define __init__(self, config).") from None
    mixer = kind(config)  # type: ignore[call-arg]
    if buffers := dict(mixer.named_buffers()):
        raise CodeError(
            f"{named} has the buffer {min(buffers)}, and a checkpoint holds only parameters. Compute it in mix."
        )
    return mixer
