"""The parts of each layer of a Llama-style model, from its config."""

from torch import nn

from longctx.models.layers import (
    Attention,
    AttentionSpec,
    Branch,
    DecoderLayer,
    ExpertsSpec,
    GatedDeltaNet,
    GatedMlp,
    LayerInput,
    Mamba2,
    MixtureOfExperts,
    NormedMixtureOfExperts,
    Part,
    RMSNorm,
)
from longctx.models.llama.config import LlamaConfig
from longctx.models.llama.predicted_kv import PredictingAttention

_LAYER_INPUT = Branch(None, "layer_input", "post_per_layer_input_norm", takes_layout=True)


def norm(config: LlamaConfig) -> RMSNorm:
    return RMSNorm(config.dim, config.norm_eps, config.backend, config.norm_offset)


def decoder_layers(config: LlamaConfig, attention_class: type[Attention]) -> nn.ModuleList:
    mixers = (_mixer(config, index, spec, attention_class) for index, spec in enumerate(config.attention_specs))
    return nn.ModuleList(_layer(config, index, *mixer) for index, mixer in enumerate(mixers))


def _layer(config: LlamaConfig, index: int, name: str, mixer: Part) -> DecoderLayer:
    parts = {name: mixer, "mlp": (mlp := _feed_forward(config, index))}
    if config.post_norms:
        first = Branch("input_layernorm", name, "post_attention_layernorm")
        second = Branch("pre_feedforward_layernorm", "mlp", "post_feedforward_layernorm")
    else:
        first, second = Branch("input_layernorm", name), Branch("post_attention_layernorm", "mlp")
    second = second._replace(takes_layout=isinstance(mlp, MixtureOfExperts))
    branches = [first, second._replace(norm=None) if isinstance(mlp, NormedMixtureOfExperts) else second]
    if width := config.per_layer_input_dim:
        parts[_LAYER_INPUT.part] = LayerInput(config.dim, width, index, config.backend, config.activation)
        branches.append(_LAYER_INPUT)
    names = (each for branch in branches for each in (branch.norm, branch.part, branch.norm_after) if each)
    modules = {each: parts[each] if each in parts else norm(config) for each in names}
    multiplier = config.residual_multiplier
    return DecoderLayer(config.dim, modules, *branches, multiplier=multiplier, has_scalar=config.layer_scalars)


def _mixer(config: LlamaConfig, index: int, spec: AttentionSpec, kind: type[Attention]) -> tuple[str, Part]:
    """Return the mixer, after the name that transformers gives it."""
    dim, backend, eps = config.dim, config.backend, config.norm_eps
    if index in config.recurrent_layers and (mamba := config.mamba):
        return "mamba", Mamba2(
            dim, mamba.spec, backend, eps, bias=mamba.bias, conv_bias=mamba.conv_bias, dt_limit=mamba.dt_limit
        )
    if index in config.recurrent_layers and config.delta_net:
        return "linear_attn", GatedDeltaNet(dim, config.delta_net.spec, backend, eps)
    kind = kind if index < config.first_predicted_layer else PredictingAttention
    biases = {"bias": config.qkv_bias, "out_bias": config.out_bias}
    attention = kind(dim, spec, backend, out_name="o_proj", norm_offset=config.norm_offset, **biases)
    if isinstance(attention, PredictingAttention):
        attention.add_predictors(dim)
    return "self_attn", attention


def _feed_forward(config: LlamaConfig, index: int) -> Part:
    dim, backend, experts = config.dim, config.backend, config.experts
    width = config.hidden_dim * (2 if config.double_wide_mlp and index >= config.first_shared_kv_layer else 1)
    mlp = GatedMlp(dim, width, backend, activation=config.activation, bias=config.mlp_bias)
    if experts is None or index in experts.dense_layers:
        return mlp
    spec = ExpertsSpec(experts.n_experts, experts.per_token, experts.hidden_dim, experts.normalize, config.activation)
    if experts.shared == "normed":
        return NormedMixtureOfExperts(dim, spec, backend, mlp, config.norm_eps)
    shared = None if experts.shared == "none" else mlp
    return MixtureOfExperts(dim, spec, backend, shared, gate_shared=experts.shared == "gated")
