"""What a setting changes after a long prompt: the next tokens' distribution, and the facts that are found.

Usage: python long_prompt_quality.py MODEL TEXT_FILE --length 32000 --seeds 1 2 3 -- '' 'model.sparse_attention=true'

Each seed takes a stretch of the text, and plants facts on unlike subjects in it. The prompt is read once. The next 256
tokens are then decoded one by one, and each fact is asked for. The first setting is the reference, and a setting
may start with another MODEL. Readings are kept in --out, so the same command goes on.
"""

import argparse
import hashlib
import random
import time
from pathlib import Path

import torch

import longctx
from longctx.data.needles import mentions
from longctx.system.allocator import reuse_freed_memory

FOLLOWING = 256
# Each fact is these words, a number, and its unit.
FACTS = """The lighthouse at Skerry Point has|steps
The royal beekeeper owns|hives
The glass factory in Murano employs|workers
The old cathedral organ has|pipes
The Norwegian submarine dived to|metres
The desert caravan set out with|camels
The chess champion has won|tournaments
The botanical greenhouse holds|orchids
The mountain railway passes through|tunnels
The pirate's treasure chest contained|rubies
The village bakery sells each morning|loaves
The astronomer has discovered|comets
The wedding cake weighed|pounds
The museum's dinosaur skeleton has|bones
The circus elephant can balance|plates
The monastery library lost in the flood|manuscripts
The fishing trawler brought home|lobsters
The emperor's palace is guarded by|archers
The vineyard in Burgundy filled|barrels
The marathon was finished by|runners
The clockmaker has repaired|watches
The volcano has been silent for|years
The hospital's new wing has|beds
The shepherd on the island keeps|sheep
The suspension bridge hangs from|cables
The opera singer received|bouquets
The silver mine is lit by|lanterns
The airship's voyage lasted|hours
The tailor sewed onto the gown|pearls
The penguin colony has built|nests
The football stadium has|gates
The detective has solved|murders
The windmill grinds each week|sacks
The painter left to his niece|canvases
The apple orchard was planted with|saplings
The postman's bicycle has travelled|miles"""


def planted(tokenizer, book, length, seed):
    """Return a prompt, the tokens that follow it in the book, and each fact's first words and number."""
    rng, facts = random.Random(seed), [line.split("|") for line in FACTS.splitlines()]
    rng.shuffle(facts)
    numbers = rng.sample(range(100, 1000), len(facts))
    lines = [tokenizer.encode(f"\n\n{words} {n} {unit}.\n\n") for (words, unit), n in zip(facts, numbers, strict=True)]
    room = length - sum(map(len, lines))
    start, gap, prompt = rng.randrange(len(book) - room - FOLLOWING), room // (len(lines) + 1), []
    for index, line in enumerate(lines):
        prompt += book[start + index * gap : start + (index + 1) * gap] + line
    prompt += book[start + len(lines) * gap : start + room]
    return prompt, book[start + room :][:FOLLOWING], list(zip(facts, numbers, strict=True))


@torch.inference_mode()
def read(model, tokenizer, prompt, following, facts):
    cache, started = model.new_cache(), time.perf_counter()
    logits = [model.prefill(torch.tensor([prompt]), cache=cache)[0]]
    prefill, size, own = time.perf_counter() - started, torch.tensor([cache.nbytes / 2**20]), cache.fork()
    times, found = [], []
    for token in following[:-1]:
        started = time.perf_counter()
        logits.append(model(torch.tensor([[token]]), cache=own)[0, 0])
        times.append(time.perf_counter() - started)
    for (words, unit), number in facts:
        question = tokenizer.encode(f"\n\nQuestion: {words} how many {unit}?\nAnswer: {words}")
        reply = model.generate(torch.tensor([question]), max_new_tokens=5, cache=cache.fork())
        found.append(mentions(tokenizer.decode(reply[0].tolist()), number))
    log_probs = torch.stack(logits).log_softmax(-1)
    losses = -log_probs[range(FOLLOWING), following]
    seconds = torch.tensor([[prefill, sorted(times)[len(times) // 2]]])
    return {"log_probs": log_probs, "losses": losses, "found": torch.tensor(found), "seconds": seconds, "size": size}


def split_model(default, setting):
    first, *others = setting.split() or ["="]
    return (default, setting.split()) if "=" in first else (first, others)


def readings(arguments, overrides):
    tokenizer, parts, model = longctx.load_tokenizer(arguments.model), [], None
    book = tokenizer.encode(Path(arguments.text).read_text(encoding="utf-8-sig"))
    for seed in arguments.seeds:
        prompt, following, facts = planted(tokenizer, book, arguments.length, seed)
        path = arguments.out / hashlib.sha256(repr((arguments.model, overrides, prompt)).encode()).hexdigest()[:16]
        if not path.exists():
            model = model or longctx.load(*split_model(arguments.model, overrides))
            torch.save(read(model, tokenizer, prompt, following, facts), path)
        parts.append(torch.load(path))
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("text")
parser.add_argument("settings", nargs="+")
parser.add_argument("--length", type=int, default=32000)
parser.add_argument("--seeds", type=int, nargs="+", default=[1])
parser.add_argument("--out", type=Path, default=Path("readings"))
arguments, reference = parser.parse_intermixed_args(), None
arguments.out.mkdir(exist_ok=True)
reuse_freed_memory()  # as the command line does
for overrides in arguments.settings:
    own = readings(arguments, overrides)
    reference = reference or own
    kl = torch.nn.functional.kl_div(own["log_probs"], reference["log_probs"], reduction="batchmean", log_target=True)
    prefill, step = own["seconds"].mean(0).tolist()
    print(
        f"{overrides}: KL {kl:.4f}, perplexity {own['losses'].mean().exp():.2f}, "
        f"{own['found'].sum()} of {len(own['found'])} facts, cache {own['size'].max():.1f} MiB, "
        f"prefill {prefill:.1f} s, {1 / step:.1f} tokens a second",
        flush=True,
    )
