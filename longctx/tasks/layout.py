"""Whether a model fits the length and the ranks that an experiment gives it."""

from longctx.config.schema import Experiment
from longctx.errors import ConfigError
from longctx.models.config import ModelConfig
from longctx.models.llama.beacon_config import beacon_of
from longctx.models.registry import meta_model
from longctx.sharding.state_dict import check_divides


def check_layout(config: ModelConfig, experiment: Experiment) -> None:
    seq_len, limit, mesh = experiment.data.seq_len, config.position_limit, experiment.mesh
    if mesh.tp_size > 1 and config.is_quantized:
        raise ConfigError("Quantized layers cannot be split. Use strategy=ddp, fsdp or cp, or model.quantization=none.")
    if limit is not None and seq_len > limit:
        raise ConfigError(
            f"data.seq_len={seq_len} exceeds the model's table of {limit} positions. Use at most {limit}."
        )
    check_divides(meta_model(config), mesh.tp_size, "Use one as strategy.tensor_parallel, or strategy=fsdp.")
    if mesh.cp_size > 1 and config.depends_on_call_length:
        raise ConfigError(
            "Dynamic RoPE and LongRoPE would differ between the slices of a sequence. Use another model.rope_method."
        )
    if mesh.cp_size > 1 and config.extra_parts:
        raise ConfigError(
            f"Context parallelism does not work on a model with {config.extra_parts[0]}. Use strategy=fsdp."
        )
    if mesh.cp_size > 1 and beacon_of(config):
        raise ConfigError(
            "Each window needs the beacons of all before it, so a sequence cannot be split. Use strategy=fsdp."
        )
    if config.device_map != "none":
        raise ConfigError("model.device_map is for generating and scoring. To spread training, use strategy=fsdp.")
