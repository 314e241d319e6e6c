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

State = tuple[Tensor, ...]  # each tensor has the batch as its first axis


class YocoConfig(PreTrainedConfig):
    """The self-decoder has `num_self_heads` heads of gated retention, or of attention with a `sliding_window`.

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


class SelfMixer(nn.Module):
    """Reads a sequence in chunks, and carries a state from each to the next."""

    def __init__(self, config: YocoConfig, name: str) -> None:
        super().__init__()
        dim = config.hidden_size
        self.config, self.name, self.head_dim = config, name, dim // config.num_self_heads
        self.q_proj = nn.Linear(dim, dim, bias=False)
        self.k_proj = nn.Linear(dim, dim, bias=False)
        self.v_proj = nn.Linear(dim, dim, bias=False)
        self.out_proj = nn.Linear(dim, dim, bias=False)

    def forward(self, x: Tensor, tokens: Tokens, states: dict[str, State]) -> Tensor:
        outputs = []
        for start in range(0, x.shape[1], CHUNK_SIZE):
            columns = slice(start, start + CHUNK_SIZE)
            chunk, own = x[:, columns], tokens.sliced(columns)
            q, k, v = (split_heads(each(chunk), self.head_dim) for each in (self.q_proj, self.k_proj, self.v_proj))
            q, k = (rotate(each, own.positions, self.config.rope_theta) for each in (q, k))
            out, states[self.name] = self.mix(chunk, q, k, v, own, states.get(self.name))
            outputs.append(out)
        return self.out_proj(torch.cat(outputs, 1))

    def mix(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, tokens: Tokens, state: State | None
    ) -> tuple[Tensor, State]:
        """Return the input of the output projection for one chunk, and the state after it."""
        raise NotImplementedError


class GatedRetention(SelfMixer):
    """S_t = gate_t S_(t-1) + k_t' v_t, and o_t = q_t S_t."""

    def __init__(self, config: YocoConfig, name: str) -> None:
        super().__init__(config, name)
        self.g_proj = nn.Linear(config.hidden_size, config.hidden_size, bias=False)
        self.gt_proj = nn.Linear(config.hidden_size, config.num_self_heads, bias=False)

    def mix(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, tokens: Tokens, state: State | None
    ) -> tuple[Tensor, State]:
        real = tokens.real[:, None, :, None]  # padding neither decays the state nor adds to it
        log_gate = F.logsigmoid(widened(self.gt_proj(x))).mT[..., None] * real / GATE_TEMPERATURE
        with torch.autocast(x.device.type, enabled=False):  # bf16 would round slow decays to 1
            q, k, v = widened(q), widened(k) * real * self.head_dim**-0.5, widened(v)
            before = state[0] if state else q.new_zeros(*q.shape[:2], self.head_dim, self.head_dim)
            since_start = log_gate.cumsum(2)
            decay = (since_start - since_start.mT).tril().exp().tril()
            out = (q @ k.mT * decay) @ v + since_start.exp() * (q @ before)
            after = since_start[:, :, -1:].exp() * before + (k * decay[:, :, -1, :, None]).mT @ v
        out = F.rms_norm(out, (self.head_dim,), eps=self.config.rms_norm_eps).to(x.dtype)
        return F.silu(self.g_proj(x)) * merge_heads(out), (after,)


class WindowAttention(SelfMixer):
    def mix(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, tokens: Tokens, state: State | None
    ) -> tuple[Tensor, State]:
        window = self.config.sliding_window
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
        mixer = GatedRetention if config.sliding_window is None else WindowAttention
        layers = range(config.num_hidden_layers // 2)
        self.layers = nn.ModuleList(YocoLayer(config, mixer(config, f"mixer.{index}")) for index in layers)

    def forward(self, x: Tensor, tokens: Tokens, cache: YocoCache) -> Tensor:
        for layer in self.layers:
            x = layer(x, tokens, cache.states)
        return x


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

    def forward(self, x: Tensor, tokens: Tokens, mask: Tensor, cache: YocoCache, wanted: slice | Tensor) -> Tensor:
        """No layer here reads another token's output, so only the `wanted` columns pass through them."""
        normed = self.kv_layer_norm(x)
        keys = cross_heads(self.k_proj(normed), tokens.positions, self.config)
        keys, values = cache.update(keys, split_heads(self.v_proj(normed), self.head_dim), 0)

        columns = torch.arange(mask.shape[1], device=x.device)
        queries = columns[-x.shape[1] :][wanted, None]
        visible = None
        if not (torch.equal(queries[:, 0], columns) and mask.all()):
            visible = (columns < queries) & mask[:, None, None, :] | (columns == queries)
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
