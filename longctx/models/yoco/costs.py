from longctx.kernels.chunked_retention import CHUNK
from longctx.models.costs import Costs, attention_flops
from longctx.models.yoco.config import YocoConfig


def yoco_costs(config: YocoConfig, context: int) -> Costs:
    dim, half, window = config.dim, config.n_layers // 2, config.sliding_window
    # Every layer keeps the input and output of two norms, and its MLP's two projections and their product.
    common = 4 * dim + 3 * config.hidden_dim
    if window is None:
        self_flops: float = 4 * dim * (config.self_head_dim + CHUNK)
        # q, k, v, the gate, the output three times (raw, normed, gated), and a state for each chunk.
        self_activations = common + 7 * dim + dim * config.self_head_dim // CHUNK
    else:
        self_flops = attention_flops(dim, context, window)
        self_activations = common + 7 * dim  # q, the output twice, and k and v with the edge of the block before
    cross_activations = common + (2 + config.cross_qk_norm + config.scalable_softmax) * dim
    cross_flops = half * attention_flops(dim, context)
    return Costs(
        mixing_flops=half * self_flops + cross_flops,
        activations=(self_activations,) * half + (cross_activations,) * half,
        prefill_skips=("cross_decoder.layers.",),
        prefill_skipped_flops=cross_flops,
    )
