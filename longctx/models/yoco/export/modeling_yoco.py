"""YOCO (Sun et al., 2024, "You Only Cache Once") for transformers. This file needs only torch and transformers.

The lower half of the layers, the self-decoder, keeps a state of fixed size. The upper half, the cross-decoder,
attends to one shared set of keys and values. Heads are laid out as [batch, heads, time, head_dim].
"""

from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, DynamicLayer, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

CHUNK_SIZE = 256  # the self-decoder mixes this many tokens at a time, so its memory is linear in the length
GATE_TEMPERATURE = 16  # dividing the log-gate by this starts the decay near 1
CONV_SIZE, MAMBA_EXPANSION = 4, 2
UNIT_LENGTH_EPS = 1e-6  # the delta rule adds this to the squared length of a query or a key

State = tuple[Tensor, ...]  # each tensor has the batch as its first axis


class YocoConfig(PreTrainedConfig):
    """The self-decoder has `num_self_heads` heads of its `self_mixer`, or of attention with a `sliding_window`.

    That mixer is "retention", "gated_delta_net" or "mamba2". The self-decoder runs `self_loops` times, with the same
    weights. With an `indexer`, all cross layers see only the "top_k" tokens by its scores, which are of width "dim".

    Three options serve recall far beyond the trained length, and are off in the authors' model. Without `cross_rope`
    the shared keys and the cross queries have no positions, and `cross_qk_norm` normalises both. `scalable_softmax`
    makes those queries grow with the log of their position.
    """

    model_type = "yoco"
    keys_to_ignore_at_inference: ClassVar = ["cache", "past_key_values"]

    def __init__(
        self,
        vocab_size: int = 32000,
        hidden_size: int = 1024,
        intermediate_size: int = 3072,
        num_hidden_layers: int = 24,
        num_self_heads: int = 4,
        num_attention_heads: int = 8,
        num_key_value_heads: int | None = None,
        sliding_window: int | None = None,
        max_position_embeddings: int = 4096,
        rope_theta: float = 10_000.0,
        rms_norm_eps: float = 1e-5,
        cross_rope: bool = True,
        cross_qk_norm: bool = False,
        scalable_softmax: bool = False,
        tie_word_embeddings: bool = False,
        use_cache: bool = True,
        self_mixer: str = "retention",
        self_loops: int = 1,
        indexer: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.vocab_size = vocab_size
        self.hidden_size = hidden_size
        self.intermediate_size = intermediate_size
        self.num_hidden_layers = num_hidden_layers
        self.num_self_heads = num_self_heads
        self.num_attention_heads = num_attention_heads
        self.num_key_value_heads = num_key_value_heads
        self.sliding_window = sliding_window
        self.max_position_embeddings = max_position_embeddings
        self.rope_theta = rope_theta
        self.rms_norm_eps = rms_norm_eps
        self.cross_rope = cross_rope
        self.cross_qk_norm = cross_qk_norm
        self.scalable_softmax = scalable_softmax
        self.tie_word_embeddings = tie_word_embeddings
        self.use_cache = use_cache
        self.self_mixer = self_mixer
        self.self_loops = self_loops
        self.indexer = indexer
        super().__init__(**kwargs)


class YocoCache(Cache):
    """One layer of keys and values, and the self-decoder's states by name."""

    def __init__(self) -> None:
        super().__init__(layers=[DynamicLayer()])
        self.states: dict[str, State] = {}

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        super().batch_select_indices(indices)
        self.states = {name: tuple(x[indices.to(x.device)] for x in state) for name, state in self.states.items()}

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.get_seq_length():
            self.batch_select_indices(torch.arange(len(self.layers[0].keys)).repeat_interleave(repeats))

    def reset(self) -> None:
        self.layers, self.states = [DynamicLayer()], {}

    def crop(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("The self-decoder's state cannot be rolled back. Keep a copy of the cache instead.")


class Tokens(NamedTuple):
    """Where the tokens of a call stand. Each is [batch, time]."""

    real: Tensor  # false on padding
    counts: Tensor  # the row's real tokens so far, this one included
    positions: Tensor

    def sliced(self, columns: slice | Tensor) -> "Tokens":
        return Tokens(*(x[:, columns] for x in self))


def split_heads(x: Tensor, head_dim: int) -> Tensor:
    return x.unflatten(-1, (-1, head_dim)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rotate(x: Tensor, positions: Tensor, theta: float) -> Tensor:
    """RoPE on neighbouring features, with frequencies from 1 to exactly 1 / theta."""
    # In fp32, an angle is off by 0.03 at position 1,000,000. Apple's GPUs have no fp64.
    exact = torch.float32 if x.device.type == "mps" else torch.float64
    frequencies = theta ** -torch.linspace(0, 1, x.shape[-1] // 2, dtype=exact, device=x.device)
    angles = positions[:, None, :, None].to(x.device) * frequencies
    a, b = widened(x).unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = angles.cos().to(a.dtype), angles.sin().to(a.dtype)
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2).to(x.dtype)


def cross_heads(x: Tensor, positions: Tensor, config: YocoConfig) -> Tensor:
    """From the projection of the cross queries or the shared keys to heads that are ready to attend."""
    heads = split_heads(x, config.hidden_size // config.num_attention_heads)
    if config.cross_qk_norm:
        heads = F.rms_norm(heads, heads.shape[-1:], eps=config.rms_norm_eps)
    return rotate(heads, positions, config.rope_theta) if config.cross_rope else heads


def scan(q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, state: Tensor | None, beta: Tensor | None = None) -> State:
    """Return the outputs and the last state of S_t = gate_t S_(t-1) + k_t' v_t, and o_t = q_t S_t.

    With `beta` it is the delta rule: in place of v_t, a token writes beta_t (v_t - k_t gate_t S_(t-1)).
    """
    with torch.autocast(q.device.type, enabled=False):  # bf16 would round slow decays to 1
        q, k, v, since_start = widened(q), widened(k), widened(v), log_gate.cumsum(2)
        before = q.new_zeros(*v.shape[:2], k.shape[3], v.shape[3]) if state is None else state
        decay, kept = (since_start - since_start.mT).tril().exp().tril(), since_start.exp()
        if beta is not None:
            system, known = beta * (k @ k.mT) * decay, beta * (v - kept * (k @ before))
            v = torch.linalg.solve_triangular(system, known, upper=False, unitriangular=True)
        out = (q @ k.mT * decay) @ v + kept * (q @ before)
        return out, kept[:, :, -1:] * before + (k * decay[:, :, -1, :, None]).mT @ v


def by_head(x: Tensor, tokens: Tokens) -> Tensor:
    """From a gate [batch, time, heads] to [batch, heads, time, 1]. It is 0 on padding, which leaves a state alone."""
    return (widened(x) * tokens.real[..., None]).mT[..., None]


class SelfMixer(nn.Module):
    """Reads a sequence in chunks, and carries a state from each to the next."""

    def __init__(self, config: YocoConfig, width: int) -> None:
        super().__init__()
        self.config, self.head_dim = config, config.hidden_size // config.num_self_heads
        self.out_proj = nn.Linear(width, config.hidden_size, bias=False)

    def forward(self, x: Tensor, tokens: Tokens, states: dict[str, State], name: str) -> Tensor:
        outputs = []
        for start in range(0, x.shape[1], CHUNK_SIZE):
            columns = slice(start, start + CHUNK_SIZE)
            out, states[name] = self.mix(x[:, columns], tokens.sliced(columns), states.get(name))
            outputs.append(out)
        return self.out_proj(torch.cat(outputs, 1))

    def mix(self, x: Tensor, tokens: Tokens, state: State | None) -> tuple[Tensor, State]:
        """Return the input of the output projection for one chunk, and the state after it."""
        raise NotImplementedError


class RotaryMixer(SelfMixer):
    def __init__(self, config: YocoConfig) -> None:
        super().__init__(config, dim := config.hidden_size)
        self.q_proj = nn.Linear(dim, dim, bias=False)
        self.k_proj = nn.Linear(dim, dim, bias=False)
        self.v_proj = nn.Linear(dim, dim, bias=False)

    def project(self, x: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (split_heads(each(x), self.head_dim) for each in (self.q_proj, self.k_proj, self.v_proj))
        q, k = (rotate(each, tokens.positions, self.config.rope_theta) for each in (q, k))
        return q, k, v


class GatedRetention(RotaryMixer):
    def __init__(self, config: YocoConfig) -> None:
        super().__init__(config)
        self.g_proj = nn.Linear(config.hidden_size, config.hidden_size, bias=False)
        self.gt_proj = nn.Linear(config.hidden_size, config.num_self_heads, bias=False)

    def mix(self, x: Tensor, tokens: Tokens, state: State | None) -> tuple[Tensor, State]:
        q, k, v = self.project(x, tokens)
        log_gate = by_head(F.logsigmoid(widened(self.gt_proj(x))), tokens) / GATE_TEMPERATURE
        k = widened(k) * tokens.real[:, None, :, None] * self.head_dim**-0.5
        out, after = scan(q, k, v, log_gate, state[0] if state else None)
        out = F.rms_norm(out, (self.head_dim,), eps=self.config.rms_norm_eps).to(x.dtype)
        return F.silu(self.g_proj(x)) * merge_heads(out), (after,)


class ConvolvedMixer(SelfMixer):
    """What Gated DeltaNet and Mamba-2 share. Their state is the convolution's last inputs, and a matrix a head."""

    def __init__(self, config: YocoConfig, heads: int, channels: int, conv_bias: bool) -> None:
        super().__init__(config, heads * config.hidden_size // config.num_self_heads)
        self.conv1d = nn.Conv1d(channels, channels, CONV_SIZE, groups=channels, bias=conv_bias)
        self.A_log = nn.Parameter(torch.zeros(heads))
        self.dt_bias = nn.Parameter(torch.zeros(heads))

    def convolve(self, x: Tensor, tokens: Tokens, state: State | None) -> tuple[Tensor, Tensor]:
        """Padding is moved in front of the past, so that no real token sees it."""
        past = state[0] if state else x.new_zeros(len(x), CONV_SIZE - 1, x.shape[2])
        order = F.pad(tokens.real, (CONV_SIZE - 1, 0), value=True).byte().argsort(dim=1, stable=True)[..., None]
        inputs = torch.cat([past, x], 1).take_along_dim(order, 1)
        out = self.conv1d(F.pad(inputs.mT, (CONV_SIZE - 1, 0))).mT.take_along_dim(order.argsort(1), 1)
        return F.silu(out[:, CONV_SIZE - 1 :]), inputs[:, 1 - CONV_SIZE :]

    def step_and_log_gate(self, dt: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
        step = by_head(F.softplus(widened(dt) + self.dt_bias), tokens)
        return step, -widened(self.A_log).exp()[:, None, None] * step


class GatedDeltaNet(ConvolvedMixer):
    def __init__(self, config: YocoConfig) -> None:
        dim, heads = config.hidden_size, config.num_self_heads
        super().__init__(config, heads, 3 * dim, conv_bias=False)
        self.in_proj_qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.in_proj_z = nn.Linear(dim, dim, bias=False)
        self.in_proj_b = nn.Linear(dim, heads, bias=False)
        self.in_proj_a = nn.Linear(dim, heads, bias=False)
        self.norm = nn.RMSNorm(self.head_dim, config.rms_norm_eps)

    def mix(self, x: Tensor, tokens: Tokens, state: State | None) -> tuple[Tensor, State]:
        channels, past = self.convolve(self.in_proj_qkv(x), tokens, state)
        q, k, v = split_heads(widened(channels), self.head_dim).chunk(3, 1)
        q, k = (each * (each.square().sum(-1, keepdim=True) + UNIT_LENGTH_EPS).rsqrt() for each in (q, k))
        log_gate, beta = self.step_and_log_gate(self.in_proj_a(x), tokens)[1], self.in_proj_b(x).sigmoid()
        out, after = scan(q * self.head_dim**-0.5, k, v, log_gate, state[1] if state else None, by_head(beta, tokens))
        return F.silu(self.in_proj_z(x)) * merge_heads(self.norm(out.to(x.dtype))), (past, after)


class Mamba2(ConvolvedMixer):
    """All heads share their queries (C) and keys (B)."""

    def __init__(self, config: YocoConfig) -> None:
        heads, width = MAMBA_EXPANSION * config.num_self_heads, MAMBA_EXPANSION * config.hidden_size
        super().__init__(config, heads, channels := width + 2 * width // heads, conv_bias=True)
        self.sizes = [width, channels, heads]
        self.in_proj = nn.Linear(config.hidden_size, sum(self.sizes), bias=False)
        self.D = nn.Parameter(torch.ones(heads))
        self.norm = nn.RMSNorm(width, config.rms_norm_eps)

    def mix(self, x: Tensor, tokens: Tokens, state: State | None) -> tuple[Tensor, State]:
        gate, channels, dt = self.in_proj(x).split(self.sizes, -1)
        channels, past = self.convolve(channels, tokens, state)
        v, k, q = split_heads(channels, self.head_dim).split([len(self.D), 1, 1], 1)
        step, log_gate = self.step_and_log_gate(dt, tokens)
        out, after = scan(q, k, v * step, log_gate, state[1] if state else None)
        out = merge_heads(out + v * self.D[:, None, None]).to(x.dtype)
        return self.norm(F.silu(gate) * out), (past, after)


class WindowAttention(RotaryMixer):
    def mix(self, x: Tensor, tokens: Tokens, state: State | None) -> tuple[Tensor, State]:
        (q, k, v), window = self.project(x, tokens), self.config.sliding_window
        assert window is not None
        counts = tokens.counts.masked_fill(~tokens.real, -window)  # so that padding lies outside every window
        if state:
            k, v, counts = torch.cat([state[0], k], 2), torch.cat([state[1], v], 2), torch.cat([state[2], counts], 1)
        distance = tokens.counts[:, None, :, None] - counts[:, None, None, :]
        visible = (distance >= 0) & (distance < window) | ~tokens.real[:, None, :, None]
        out = F.scaled_dot_product_attention(q, k, v, visible)
        counts, kept = counts.topk(min(window, counts.shape[1]))
        k, v = (each.take_along_dim(kept[:, None, :, None], 2) for each in (k, v))
        return merge_heads(out), (k, v, counts)


class CrossAttention(nn.Module):
    def __init__(self, config: YocoConfig) -> None:
        super().__init__()
        self.config = config
        self.q_proj = nn.Linear(config.hidden_size, config.hidden_size, bias=False)
        self.out_proj = nn.Linear(config.hidden_size, config.hidden_size, bias=False)
        if config.scalable_softmax:
            self.softmax_scale = nn.Parameter(torch.ones(config.num_attention_heads))

    def forward(self, x: Tensor, tokens: Tokens, keys: Tensor, values: Tensor, visible: Tensor | None) -> Tensor:
        q = cross_heads(self.q_proj(x), tokens.positions, self.config)
        if self.config.scalable_softmax:
            log_keys = (tokens.positions[:, None, :, None] + 2).float().log()
            q = q * (self.softmax_scale[:, None, None] * log_keys).to(q.dtype)
        out = F.scaled_dot_product_attention(q, keys, values, visible, is_causal=visible is None, enable_gqa=True)
        return self.out_proj(merge_heads(out))


class FeedForward(nn.Module):
    def __init__(self, config: YocoConfig) -> None:
        super().__init__()
        self.fc1 = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.gate = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.fc2 = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.silu(self.fc1(x)) * self.gate(x))  # despite the names, SiLU acts on fc1


class YocoLayer(nn.Module):
    def __init__(self, config: YocoConfig, mixer: nn.Module) -> None:
        super().__init__()
        self.mixer_layer_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mixer = mixer
        self.final_layer_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.ffn = FeedForward(config)

    def forward(self, x: Tensor, *context: Any) -> Tensor:
        x = x + self.mixer(self.mixer_layer_norm(x), *context)
        return x + self.ffn(self.final_layer_norm(x))


class SelfDecoder(nn.Module):
    def __init__(self, config: YocoConfig) -> None:
        super().__init__()
        mixers: dict[str, Any] = {"retention": GatedRetention, "gated_delta_net": GatedDeltaNet, "mamba2": Mamba2}
        mixer = mixers[config.self_mixer] if config.sliding_window is None else WindowAttention
        self.layers = nn.ModuleList(YocoLayer(config, mixer(config)) for _ in range(config.num_hidden_layers // 2))
        self.loops = config.self_loops

    def forward(self, x: Tensor, tokens: Tokens, cache: YocoCache) -> Tensor:
        for index, layer in enumerate(list(self.layers) * self.loops):
            x = layer(x, tokens, cache.states, f"mixer.{index}")
        return x


class Indexer(nn.Module):
    """It is not trained here, since its choice has no gradient."""

    def __init__(self, config: YocoConfig, dim: int, top_k: int) -> None:
        super().__init__()
        self.config, self.top_k = config, top_k
        self.q_proj = nn.Linear(config.hidden_size, dim, bias=False)
        self.k_proj = nn.Linear(config.hidden_size, dim, bias=False)

    @torch.no_grad()
    def forward(self, x: Tensor, tokens: Tokens, cache: YocoCache, wanted: slice | Tensor, visible: Tensor) -> Tensor:
        """Return what is left of `visible` by the choice of the `wanted` columns."""
        config, q, k = self.config, self.q_proj(x[:, wanted])[:, None], self.k_proj(x)[:, None]
        k = F.rms_norm(k, k.shape[-1:], eps=config.rms_norm_eps) if config.cross_qk_norm else k
        if config.cross_rope:
            q = rotate(q, tokens.positions[:, wanted], config.rope_theta)
            k = rotate(k, tokens.positions, config.rope_theta)
        cache.states["index"] = (k := torch.cat([*cache.states.get("index", ()), k], 2),)
        scores = (widened(q) @ widened(k).mT).masked_fill(~visible, -torch.inf)
        chosen = scores.topk(min(self.top_k, k.shape[2])).indices
        return visible & torch.zeros_like(visible).scatter(-1, chosen, True)


class CrossDecoder(nn.Module):
    def __init__(self, config: YocoConfig) -> None:
        super().__init__()
        self.config, self.head_dim = config, config.hidden_size // config.num_attention_heads
        kv_dim = (config.num_key_value_heads or config.num_attention_heads) * self.head_dim
        self.kv_layer_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.k_proj = nn.Linear(config.hidden_size, kv_dim, bias=False)
        self.v_proj = nn.Linear(config.hidden_size, kv_dim, bias=False)
        layers = range(config.num_hidden_layers // 2)
        self.layers = nn.ModuleList(YocoLayer(config, CrossAttention(config)) for _ in layers)
        self.indexer = Indexer(config, config.indexer["dim"], config.indexer["top_k"]) if config.indexer else None

    def forward(self, x: Tensor, tokens: Tokens, mask: Tensor, cache: YocoCache, wanted: slice | Tensor) -> Tensor:
        """No layer here reads another token's output, so only the `wanted` columns pass through them."""
        normed = self.kv_layer_norm(x)
        keys = cross_heads(self.k_proj(normed), tokens.positions, self.config)
        keys, values = cache.update(keys, split_heads(self.v_proj(normed), self.head_dim), 0)

        columns = torch.arange(mask.shape[1], device=x.device)
        queries = columns[-x.shape[1] :][wanted, None]
        visible = None
        if self.indexer or not (torch.equal(queries[:, 0], columns) and mask.all()):
            visible = (columns < queries) & mask[:, None, None, :] | (columns == queries)
        if self.indexer:
            visible = self.indexer(normed, tokens, cache, wanted, visible)
        x, tokens = x[:, wanted], tokens.sliced(wanted)
        for layer in self.layers:
            x = layer(x, tokens, keys, values, visible)
        return x


class YocoForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = YocoConfig
    _tied_weights_keys: ClassVar = {"output_projection.weight": "embed_tokens.weight"}
    _no_split_modules: ClassVar = ["YocoLayer"]
    _supports_sdpa = True
    _is_stateful = True

    def __init__(self, config: YocoConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.self_decoder = SelfDecoder(config)
        self.cross_decoder = CrossDecoder(config)
        self.layer_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.output_projection = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def get_output_embeddings(self) -> nn.Linear:
        return self.output_projection

    def set_output_embeddings(self, head: nn.Linear) -> None:
        self.output_projection = head

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False  # `forward` makes a YocoCache

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: YocoCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        past_key_values: YocoCache | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """The arguments are those of any causal language model. `past_key_values` is the older name of `cache`."""
        cache = past_key_values if cache is None else cache
        keeps_cache = cache is not None or (self.config.use_cache if use_cache is None else use_cache)
        cache = YocoCache() if cache is None else cache
        if not isinstance(cache, YocoCache):
            raise TypeError(f"YOCO cannot use a {type(cache).__name__}. Pass no cache, or one that it has returned.")
        if kwargs.get("output_attentions") or kwargs.get("output_hidden_states"):
            raise NotImplementedError("YOCO returns no attentions or hidden states. Use forward hooks.")

        x = (self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds) * self.config.hidden_size**0.5
        batch, length = x.shape[:2]
        mask = x.new_ones(batch, cache.get_seq_length() + length) if attention_mask is None else attention_mask
        mask = mask.bool()
        counts = mask.cumsum(1)[:, -length:]
        tokens = Tokens(mask[:, -length:], counts, counts - 1 if position_ids is None else position_ids)

        wanted = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        x = self.cross_decoder(self.self_decoder(x, tokens, cache), tokens, mask, cache, wanted)
        logits = self.output_projection(self.layer_norm(x))
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(loss, logits, cache if keeps_cache else None)
