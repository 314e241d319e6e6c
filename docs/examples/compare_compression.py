"""Perplexity, retrieval and cache size of a SmolLM2 after a long prompt, under longctx or one of kvpress's presses.

Usage: python compare_compression.py BOOK LENGTH PROMPTS MODEL [OVERRIDE ...]
       python compare_compression.py BOOK LENGTH PROMPTS MODEL kvzip|compactor SHARE_KEPT

Each prompt is a stretch of the book with four numbers in its first 85%. It is read once, before any question is known.
From that cache, the book's next 256 tokens are scored, and each number is asked for. A number is found if greedy
decoding gives all of it. The wording is not that of `longctx compress`'s calibration.
"""

import copy
import json
import math
import random
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

CITIES = ["Oslo", "Lima", "Cairo", "Dublin", "Madrid", "Tokyo", "Vienna", "Sydney", "Boston", "Athens"]
CONTINUATION = 256
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the 360M model has the same


def longctx_reader(source, overrides):
    import longctx

    model = longctx.load(source, overrides)

    def read(ids):
        cache = model.new_cache(ids.shape[1] + CONTINUATION)
        model.prefill(ids, cache=cache)
        return cache.nbytes, lambda more: model(more, cache=copy.deepcopy(cache))[0]

    return read


def kvpress_reader(source, name, kept):
    import kvpress

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    press = kvpress.KVzipPress(1 - kept) if name == "kvzip" else kvpress.AdaKVPress(kvpress.CompactorPress(1 - kept))

    def read(ids):
        cache, length = DynamicCache(), ids.shape[1]
        with press(model):
            model.model(input_ids=ids, past_key_values=cache)

        def logits(more):
            positions = torch.arange(length, length + more.shape[1])[None]
            return model(more, past_key_values=copy.deepcopy(cache), position_ids=positions).logits[0]

        # Both presses only mask what they drop. This counts what they keep, as if it were stored in bf16.
        return int(kept * sum(4 * layer.keys.numel() for layer in cache.layers)), logits

    return read


def main(book, length, prompts, source, *settings):
    tokenizer, length, prompts = AutoTokenizer.from_pretrained(TOKENIZER), int(length), int(prompts)
    by_kvpress = settings[:1] in (("kvzip",), ("compactor",))
    read = kvpress_reader(source, settings[0], float(settings[1])) if by_kvpress else longctx_reader(source, settings)

    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def follow(logits, ids):
        """The log-probabilities of ids[1:], and whether each is the likeliest token."""
        scores, targets = logits(torch.tensor([ids[:-1]])).log_softmax(-1), torch.tensor(ids[1:])
        return scores.gather(1, targets[:, None])[:, 0], scores.argmax(-1) == targets

    message = [{"role": "user", "content": "\0"}]
    before, after = tokenizer.apply_chat_template(message, tokenize=False, add_generation_prompt=True).split("\0")
    tokens, losses, found, probabilities = encode(Path(book).read_text(encoding="utf-8-sig")), [], [], []
    for index in range(prompts):
        rng = random.Random(f"{length}:{index}")
        numbers = {city: rng.randrange(1000, 10000) for city in rng.sample(CITIES, 4)}
        needles = [encode(f"\nThe number of {city} is {number}.\n") for city, number in numbers.items()]
        room = length - len(encode(before)) - sum(map(len, needles))
        stop = rng.randrange(room + 1000, len(tokens) - 10_000)
        body = tokens[stop - room : stop]
        for place, needle in sorted(((rng.randrange(int(0.85 * room)), each) for each in needles), reverse=True):
            body[place:place] = needle
        nbytes, logits = read(torch.tensor([encode(before) + body]))
        losses.append(-follow(logits, tokens[stop : stop + CONTINUATION + 1])[0].mean().item())
        for city, number in numbers.items():
            question = encode(f"\n\nWhat is the number of {city}?{after}The number of {city} is ")
            scores, greedy = (each[len(question) - 1 :] for each in follow(logits, question + encode(str(number))))
            found.append(bool(greedy.all()))
            probabilities.append(scores.sum().exp().item())
        result = {"perplexity": math.exp(sum(losses) / len(losses)), "found": sum(found), "asked": len(found)}
        print(
            json.dumps(result | {"probability": sum(probabilities) / len(found), "cache_mib": nbytes / 2**20}),
            flush=True,
        )


with torch.no_grad():
    main(*sys.argv[1:])
