"""The mean KL divergence from fp32 of a model's decoding path, under each of several settings.

Usage: python decoding_kl.py MODEL TEXT_FILE 'model.quantization=int8' 'model.quantization=int8 model.cache_dtype=int8'

It reads six windows of 1,024 tokens. The first half of each is the prompt, and the second is decoded token by token.
"""

import sys
from pathlib import Path

import torch

import longctx

WINDOWS, LENGTH = 6, 1024
source, text, *settings = sys.argv[1:]
tokens = longctx.load_tokenizer(source).encode(Path(text).read_text(encoding="utf-8-sig"))
ids = torch.tensor(tokens[: WINDOWS * LENGTH]).view(WINDOWS, LENGTH)

with torch.no_grad():
    model = longctx.load(source, ["model.dtype=fp32"])
    exact = torch.cat([model(row[None])[:, LENGTH // 2 :].log_softmax(-1) for row in ids])
    for overrides in settings:
        model = longctx.load(source, overrides.split())
        cache, total = model.new_cache(LENGTH), 0.0
        model.prefill(ids[:, : LENGTH // 2], cache=cache)
        for step, token in enumerate(ids[:, LENGTH // 2 :].split(1, 1)):
            ours = model(token, cache=cache)[:, 0].log_softmax(-1)
            total += torch.nn.functional.kl_div(ours, exact[:, step], reduction="batchmean", log_target=True).item()
        print(f"{overrides}: KL {total / (LENGTH // 2):.5f}", flush=True)
