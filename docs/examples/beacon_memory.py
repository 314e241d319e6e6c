"""Do beacons remember? Scores the last 128 of 512 tokens at 32 places in a book, with five kinds of past.

Usage: python beacon_memory.py BEACON_RUN BOOK OTHER_BOOK
"""

import sys
from pathlib import Path

import torch

import longctx

WINDOW, LENGTH, PLACES = 128, 512, 32
run, *books = sys.argv[1:]


def passages(book):
    ids = torch.tensor(longctx.load_tokenizer(run).encode(Path(book).read_text(encoding="utf-8-sig")))
    starts = torch.linspace(0, len(ids) - LENGTH, PLACES + 2).long()[1:-1]  # neither the title page nor the licence
    return ids[starts[:, None] + torch.arange(LENGTH + 1)]


@torch.no_grad()
def perplexity(model, rows):
    targets = rows[:, 1:].clone()
    targets[:, :-WINDOW] = -100
    losses = [model.token_losses(*batch).sum() for batch in zip(rows[:, :-1].split(4), targets.split(4), strict=True)]
    return (sum(losses) / (PLACES * WINDOW)).exp().item()


own, other = map(passages, books)
past = LENGTH - WINDOW
trained, base = longctx.load(run), longctx.load(run, ["model.beacon=null"])
settings = [f"model.beacon.window={WINDOW}", "model.beacon.ratio=8", "model.beacon.sink_size=1"]
cases = {
    "trained beacons": (trained, own),
    "no memory": (base, own[:, past:]),
    "another book's memory": (trained, torch.cat([other[:, :past], own[:, past:]], 1)),
    "full attention": (base, own),
    "untrained beacons": (longctx.load("HuggingFaceTB/SmolLM2-135M", settings), own),
}
for name, case in cases.items():
    print(f"{name}: {perplexity(*case):.2f}", flush=True)
