"""Compare `longctx plan` with the peak resident size of real commands, on Linux.

Usage: python measure_memory.py TEXT [CASE]...   TEXT is a file of 100 kB or more.
"""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import Request, urlopen

SMOL = "HuggingFaceTB/SmolLM2-135M"
# SmolLM2-135M's shape and tokenizer, with 8 of its 30 layers and random weights, in bf16.
CUT = (
    f"model=llama_tiny tokenizer.path={SMOL} model.dim=576 model.hidden_dim=1536 model.n_heads=9 model.n_kv_heads=3 "
    "model.n_layers=8 model.tie_embeddings=true model.max_position_embeddings=16384 model.dtype=bf16"
)
YOCO = f"model=yoco_bench tokenizer.path={SMOL} tokenizer.vocab_size=null"
STEPS = "trainer.max_steps=2 data.val_max_tokens=1024 data.global_batch_size=2 data.seq_len=512"
LORA = f"{STEPS} task=lora checkpoint=cut"
TRAINING = {
    "yoco-tiny": "model=yoco_tiny trainer.max_steps=10",
    "gpt2-tiny": "model=gpt2_tiny trainer.max_steps=10",
    "yoco": f"{STEPS} {YOCO}",
    "gpt2": f"{STEPS} model=gpt2 tokenizer=bytes model.n_layers=3",
    "gpt2-long": f"{STEPS} model=gpt2_tiny data.seq_len=2048",
    "large-batch": f"{STEPS} model=llama_tiny model.dim=256 model.hidden_dim=768 data.global_batch_size=64",
    "finetune": f"{STEPS} task=finetune checkpoint=cut",
    "checkpointing": f"{STEPS} model=llama_tiny model.dim=256 model.n_layers=12 data.global_batch_size=8 "
    "model.activation_checkpointing=true",
    "yoco-checkpointing": f"{STEPS} {YOCO} data.seq_len=2048 data.global_batch_size=1 "
    "model.activation_checkpointing=true",
    "lora": LORA,
    "lora-long": f"{LORA} trainer.max_steps=8 data.micro_batch_size=1 data.seq_len=768 data.global_batch_size=1",
    "lora-bf16": f"{LORA} model.dtype=bf16 task.lora.targets=[all-linear]",
    "lora-nf4": f"{LORA} model.quantization=nf4 model.activation_checkpointing=true",
    "lora-int4": f"{LORA} model.quantization=int4",
}
# The model with its overrides, the tokens of a prompt, and the prompts that are sent at once.
SERVING = {
    "serve": (SMOL, 2048, 1),
    "serve-four": ("cut", 3072, 4),
    "serve-int4": ("cut model.quantization=int4 model.cache_dtype=int8", 4096, 1),
    "serve-yoco": ("yoco", 131_072, 1),
    "serve-compressed": ("small", 4096, 2),  # which the last compression has left
}
EFFORT = "compress.fill_tokens=1024 compress.max_kl=99"
COMPRESSION = {
    "compress": ("cut", "compress.length=2048 compress.samples=2"),
    "compress-smol": (SMOL, "compress.length=1024 compress.samples=1"),
}

# A child's getrusage would count this process too.
MEASURED = """
import atexit, runpy, sys
atexit.register(lambda: print(open("/proc/self/status").read(), file=sys.stderr))
runpy.run_module("longctx", run_name="__main__")
"""


def start(command: str) -> subprocess.Popen[str]:
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, "-c", MEASURED, *command.split()], stdout=pipe, stderr=pipe, text=True)


def peak(process: subprocess.Popen[str]) -> int:
    _, errors = process.communicate()
    assert process.returncode == 0, errors
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", errors)[0])


def serving_peak(model: str, context: int, requests: int) -> int:
    server = start(f"serve --port 0 --served-name m --max-context {context} --checkpoint {model}")
    try:
        assert server.stderr is not None
        url = next(line.split()[-1] for line in server.stderr if line.startswith("Serving"))

        def ask(number: int) -> None:
            prompt = [4 + (number + 7 * index) % 200 for index in range(context - 64)]
            body = json.dumps({"model": "m", "prompt": prompt, "max_tokens": 64, "temperature": 0}).encode()
            with urlopen(Request(f"{url}/completions", body, {"Content-Type": "application/json"})) as reply:
                reply.read()

        with ThreadPoolExecutor(requests) as clients:
            list(clients.map(ask, range(requests)))
    finally:
        server.terminate()
    return peak(server)


def measure(name: str, text: Path) -> int:
    if name in TRAINING:
        return peak(start(f"train {TRAINING[name]} data.path={text} run_dir=run --force"))
    if name in SERVING:
        return serving_peak(*SERVING[name])
    model, sizes = COMPRESSION[name]
    return peak(start(f"compress {model} small --data {text} {sizes} {EFFORT} --force"))


def planned(name: str) -> int:
    from longctx.planning.report import plan

    if name in TRAINING:
        return plan(TRAINING[name].split()).train_memory_bytes
    if name in SERVING:
        model, context, requests = SERVING[name]
        checkpoint, *overrides = model.split()
        return plan(overrides, checkpoint, context, requests=requests).serve_memory_bytes
    model, sizes = COMPRESSION[name]
    return plan(sizes.split(), model).compress_memory_bytes or 0


def main() -> None:
    text = Path(sys.argv[1]).absolute()
    with TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["LONGCTX_CACHE"] = folder  # or compress would reuse its measurements
        peak(start(f"init --out cut {CUT}"))
        peak(start(f"init --out yoco {YOCO}"))
        for name in sys.argv[2:] or [*TRAINING, *COMPRESSION, *SERVING]:
            expected, actual = planned(name), measure(name, text)
            print(
                f"| `{name}` | {expected / 2**20:,.0f} | {actual / 2**20:,.0f} | {expected / actual - 1:+.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
