"""The command line, from training to generating, in processes of its own."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from longctx.bench.gpu_check.plan import Check, Plan, Skipped

_SECONDS_FOR_A_COMMAND = 100


def command_checks(plan: Plan) -> Iterator[Check]:
    yield Check("`longctx train` in fp16, and `longctx generate`", partial(_train, plan, ["trainer.precision=fp16"], 1))
    yield Check("FSDP and context parallelism on two GPUs", partial(_train, plan, ["strategy=cp"], 2))


def _train(plan: Plan, overrides: Sequence[str], devices: int) -> str:
    if missing := [name for name in ("lightning", "hydra", "typer") if find_spec(name) is None]:
        raise Skipped(f"{missing[0]} is not installed")
    if devices > max(torch.cuda.device_count(), 1):
        raise Skipped(f"it needs {devices} GPUs")
    with TemporaryDirectory(prefix="longctx-gpu-check-") as folder:
        run, device = Path(folder) / "run", plan.device.type
        data = [f"data.path={Path(__file__).parent}/*.py", f"data.cache_dir={folder}/cache", "tokenizer=bytes"]
        sizes = ["data.seq_len=64", "data.global_batch_size=2", f"trainer.max_steps={plan.train_steps}"]
        where = [f"run_dir={run}", f"trainer.accelerator={device}", f"model.backend={plan.backend}"]
        generate = ["generate", f"--checkpoint={run}", "--prompt=def ", "--max-new-tokens=8", f"--device={device}"]
        return _run("train", *data, *sizes, *where, *overrides) or _run(*generate, f"--world-size={devices}")


def _run(*arguments: str) -> str:
    command = [sys.executable, "-m", "longctx", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS_FOR_A_COMMAND)
    if done.returncode or "differ from the reference" in done.stderr:
        return f"`longctx {arguments[0]}` ended with status {done.returncode}:\n{done.stderr}"
    return ""
