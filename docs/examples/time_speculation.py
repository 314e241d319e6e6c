"""Time four kinds of reply with and without `model.speculation=ngram`.

Usage: python time_speculation.py MODEL TEXT_FILE SOURCE_FILE [OVERRIDES]
"""

import statistics
import sys
import time
from pathlib import Path

import torch

import longctx
from longctx.system.allocator import reuse_freed_memory

NEW_TOKENS, ROUNDS = 160, 3


def reply(model, ids):
    """Return a greedy reply, and its seconds without those of the prefill."""
    started = time.perf_counter()
    model.generate(ids, max_new_tokens=1)
    middle = time.perf_counter()
    tokens = model.generate(ids, max_new_tokens=NEW_TOKENS, stop_at_eos=True)[0].tolist()
    return tokens, time.perf_counter() - middle - (middle - started)


reuse_freed_memory()  # as the command line does
name, text, source, *overrides = sys.argv[1:]
text, source = (Path(path).read_text(encoding="utf-8-sig") for path in (text, source))
passage = " ".join(text[len(text) // 2 :].split()[:250])
prompts = {
    "A copy": f"{passage}\n\nRepeat this text word for word.",
    "An edit": f"```python\n{source[:1200]}\n```\n\nWrite this file again, with a comment above each function.",
    "A summary": f"{passage}\n\nSummarize this text.",
    "A story": "Write a long story about a lighthouse keeper.",
}
tokenizer = longctx.load_tokenizer(name)
models = [longctx.load(name, [*overrides, *own]) for own in ([], ["model.speculation=ngram"])]
for kind, prompt in prompts.items():
    ids = torch.tensor([tokenizer.encode_chat([{"role": "user", "content": prompt}])])
    for model in models:
        model.generate(ids, max_new_tokens=24)  # loads every kernel
    rounds = [[reply(model, ids) for model in models] for _ in range(ROUNDS)]
    (plain, _), (drafted, _) = rounds[0]
    slow, fast = (
        statistics.median((len(tokens) - 1) / seconds for tokens, seconds in side) for side in zip(*rounds, strict=True)
    )
    print(f"{kind}, {len(plain)} tokens: {slow:.1f} a second, and {fast:.1f} with drafts, {fast / slow:.2f}x.", end=" ")
    print("The replies are equal." if plain == drafted else "The replies differ.", repr(tokenizer.decode(plain)[:80]))
