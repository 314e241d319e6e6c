"""Time reading a text and decoding after it, by length, and plot both.

Usage: python time_long_prompt.py MODEL TEXT_FILE --ours 'dense=' --ours 'sparse=model.sparse_attention=true' \\
           --peer 'llama.cpp=llama-batched-bench -m model.gguf -fa on'

We read the text once, and stop the clock at each length to decode from a fork of the cache. A peer is a command that
starts `llama-batched-bench`. The sides take turns for --rounds, and the medians count. Times are kept in --out by name,
so the same command goes on.
"""

import argparse
import json
import shlex
import subprocess
import time
from functools import cache
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

import longctx
from longctx.system.allocator import reuse_freed_memory

NEW_TOKENS, SHORT = 64, 1024


@cache
def warmed_up(overrides):
    model = longctx.load(arguments.model, overrides.split())
    model.generate(ids[:, : 4200 if model.config.sparse_attention else 512], max_new_tokens=2)  # loads every kernel
    return model


def time_ours(overrides):
    model = warmed_up(overrides)
    read, seconds, start = model.new_cache(), 0, 0
    for length in arguments.lengths:
        started = time.perf_counter()
        model.prefill(ids[:, start:length], cache=read)
        seconds, start, own = seconds + time.perf_counter() - started, length, read.fork()
        started = time.perf_counter()
        reply = model.generate(ids[:, length : length + 1], max_new_tokens=NEW_TOKENS, cache=own)
        yield length, seconds, reply.shape[1] / (time.perf_counter() - started)


def time_peer(command):
    for length in arguments.lengths:
        prompts = f"{length},{length}" if length < SHORT else length  # the first warms up
        sizes = f"-c {length + 256} -npp {prompts} -ntg {NEW_TOKENS} -npl 1 -t {torch.get_num_threads()}"
        done = subprocess.run(shlex.split(f"{command} {sizes}"), capture_output=True, text=True, check=True)
        rows = [line.replace("|", " ").split() for line in (done.stdout + done.stderr).splitlines() if line[:1] == "|"]
        yield length, float(rows[-1][4]), float(rows[-1][7])


def plot(times, path):
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for column, axes in enumerate(figure.subplots(1, 2), 1):
        for name, rows in times.items():
            axes.plot([row[0] for row in rows], [row[column] for row in rows], marker="o", label=name)
        axes.set(xlabel="Tokens in the prompt", ylim=0)
        axes.set_title(("Seconds to read the prompt", "Tokens a second after it")[column - 1])
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.savefig(path, dpi=110)


parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("text")
parser.add_argument("--ours", action="append", default=[], metavar="NAME=OVERRIDES")
parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND")
parser.add_argument("--lengths", type=int, nargs="+", default=[2048, 4096, 8192, 16384, 32256])
parser.add_argument("--rounds", type=int, default=1)
parser.add_argument("--out", type=Path, default=Path("times.json"))
arguments = parser.parse_args()
reuse_freed_memory()  # as the command line does
text = Path(arguments.text).read_text(encoding="utf-8-sig")
ids = torch.tensor([longctx.load_tokenizer(arguments.model).encode(text)])
times = json.loads(arguments.out.read_text()) if arguments.out.exists() else {}
for turn in range(arguments.rounds):
    for measure, sides in ((time_ours, arguments.ours), (time_peer, arguments.peer)):
        for name, _, side in (each.partition("=") for each in sides):
            if len(times.setdefault(name, [])) == turn:
                with torch.inference_mode():
                    times[name].append(list(measure(side)))
                arguments.out.write_text(json.dumps(times))
medians = {name: np.median(rounds, 0) for name, rounds in times.items()}
for name, rows in medians.items():
    for length, seconds, rate in rows:
        print(f"{name}: {length:,.0f} tokens in {seconds:.3f} s, {length / seconds:.1f} a second; then {rate:.1f}")
plot(medians, arguments.out.with_suffix(".png"))
