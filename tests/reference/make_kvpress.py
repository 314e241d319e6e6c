"""Record which tokens two of kvpress's presses keep. It needs kvpress, which pins an older transformers."""

from pathlib import Path

import kvpress
import torch
from safetensors.torch import save_file
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

HERE, LENGTH, KEEP = Path(__file__).parent / "kvpress", 96, 0.25

torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": LENGTH}
config = LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2)
model, ids = LlamaForCausalLM(config).eval().requires_grad_(False), torch.randperm(LENGTH)[None]
model.save_pretrained(HERE)


def keys_under(press):
    with press(model):
        model(ids, past_key_values=(cache := DynamicCache()))
    return [layer.keys[0] for layer in cache.layers]


whole, kept = keys_under(kvpress.KnormPress(0.0)), {}
# This press gathers the keys that it keeps, and the next one masks the others.
pairs = zip(keys_under(kvpress.KnormPress(1 - KEEP)), whole, strict=True)
kept["knorm"] = torch.stack([(own[:, :, None] == keys[:, None]).all(-1).any(1) for own, keys in pairs])
keys_under(kvpress.AdaKVPress(kvpress.KeyDiffPress(1 - KEEP), alpha_safeguard=0))
kept["adakv_keydiff"] = torch.ones_like(kept["knorm"])
for own, layer in zip(kept["adakv_keydiff"], model.model.layers, strict=True):
    own[layer.self_attn.masked_key_indices[1:]] = False
save_file(kept | {"ids": ids}, HERE.with_suffix(".safetensors"))
