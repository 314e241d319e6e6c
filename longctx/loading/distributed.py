"""Starting ranks for inference, and giving each its model."""

from longctx.checkpoints.assembly import assemble
from longctx.checkpoints.checkpoint import Checkpoint
from longctx.display.console import is_rank_zero
from longctx.errors import ConfigError
from longctx.loading.modules import build, check_fits, with_adapter_resolved
from longctx.loading.precision import in_device_precision
from longctx.models.base import LanguageModel
from longctx.models.registry import meta_model
from longctx.sharding import ranks
from longctx.sharding.state_dict import check_divides
from longctx.system.hardware import pick_device


def build_on_ranks(checkpoint: Checkpoint, device: str, *, tp_size: int = 1, dp_size: int = 1) -> LanguageModel:
    """Start `tp_size` ranks that split the model, or `dp_size` ranks that each hold all of it."""
    if tp_size > 1 and dp_size > 1:
        raise ConfigError("--world-size splits the model and --devices splits the text. Use one of them.")
    if tp_size * dp_size > 1 and checkpoint.config.device_map != "none":
        raise ConfigError("model.device_map spreads the model within one process. Drop --world-size and --devices.")
    if tp_size > 1:
        checkpoint = with_adapter_resolved(checkpoint)
        if checkpoint.adapter is not None or checkpoint.config.is_quantized:
            raise ConfigError(
                "--world-size splits plain weights only. Use model.device_map=auto, or else "
                "model.quantization=none, and leave an adapter to be merged."
            )
    check_divides(meta_model(checkpoint.config), tp_size, "Use one of them as --world-size.")
    first = pick_device(device)
    checkpoint = in_device_precision(checkpoint, first)
    if tp_size * dp_size > 1 and is_rank_zero():  # CPU ranks share one memory
        sizes = list(assemble(with_adapter_resolved(checkpoint)).sizes.values())
        check_fits(checkpoint, sizes, first, dp_size if first.type == "cpu" else 1 / tp_size)
    own = ranks.launch(device, tp_size * dp_size)
    ranks.check_same_model(checkpoint.name)
    if tp_size == 1:
        return ranks.on_every_rank(lambda: build(checkpoint, own))
    from longctx.sharding.parallelize import for_inference  # DTensor and FSDP are slow to import

    return ranks.on_every_rank(lambda: for_inference(checkpoint, own))
