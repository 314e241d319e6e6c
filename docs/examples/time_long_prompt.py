"""Time reading a text and decoding after it, by length, and plot both.

Usage: python time_long_prompt.py MODEL TEXT_FILE --ours 'dense=' --ours 'sparse=model.sparse_attention=true' \\
           --peer 'llama.cpp=llama-batched-bench -m model.gguf -fa on'

We read the text once, and stop the clock at each length to decode from a fork of the cache. A peer is a command that
starts `llama-batched-bench`. Times are kept in --out by name, so the same command goes on.
"""

import argparse
import json
import shlex
import subprocess
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure

import longctx
from longctx.system.allocator import reuse_freed_memory

NEW_TOKENS = 64


@torch.inference_mode()
def time_ours(arguments, overrides):
    model, tokenizer = longctx.load(arguments.model, overrides.split()), longctx.load_tokenizer(arguments.model)
    ids = torch.tensor([tokenizer.encode(Path(arguments.text).read_text(encoding="utf-8-sig"))])
    model.generate(ids[:, :4200], max_new_tokens=2)  # loads every kernel
    cache, seconds, start = model.new_cache(), 0, 0
    for length in arguments.lengths:
        started = time.perf_counter()
        model.prefill(ids[:, start:length], cache=cache)
        seconds, start, own = seconds + time.perf_counter() - started, length, cache.fork()
        started = time.perf_counter()
        reply = model.generate(ids[:, length : length + 1], max_new_tokens=NEW_TOKENS, cache=own)
        yield length, seconds, reply.shape[1] / (time.perf_counter() - started)


def time_peer(arguments, command):
    for length in arguments.lengths:
        sizes = f"-c {length + 256} -npp {length} -ntg {NEW_TOKENS} -npl 1 -t {torch.get_num_threads()}"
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
parser.add_argument("--out", type=Path, default=Path("times.json"))
arguments = parser.parse_args()
reuse_freed_memory()  # as the command line does
times = json.loads(arguments.out.read_text()) if arguments.out.exists() else {}
for measure, sides in ((time_ours, arguments.ours), (time_peer, arguments.peer)):
    for name, _, side in (each.partition("=") for each in sides):
        times[name] = times.get(name) or list(measure(arguments, side))
        arguments.out.write_text(json.dumps(times))
        for length, seconds, rate in times[name]:
            print(f"{name}, {length:,} tokens: prefill {seconds:.1f} s, then {rate:.1f} tokens a second", flush=True)
plot(times, arguments.out.with_suffix(".png"))
