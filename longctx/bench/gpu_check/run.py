"""Running the checks, and saying how each went."""

import time
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec

import torch

from longctx.bench.gpu_check.model_checks import model_checks
from longctx.bench.gpu_check.plan import Check, Plan, Skipped
from longctx.bench.kernels import compare_kernels
from longctx.display.console import show_error, show_messages
from longctx.display.results import show_result
from longctx.models.registry import parse_model_config
from longctx.system.hardware import DTYPE_NAMES, describe


def main() -> int:
    if not torch.cuda.is_available():
        show_error(f"gpu-check needs a GPU, and PyTorch {torch.__version__} sees none. Nothing was checked.")
        return 1
    if find_spec("triton") is None:
        show_error("gpu-check needs Triton, which the `triton` extra installs. Nothing was checked.")
        return 1
    show_messages()
    plan = Plan(torch.device("cuda", torch.cuda.current_device()))
    print(f"{describe(plan.device)}, torch {torch.__version__}, Triton {version('triton')}")
    return run_all(checks_of(plan))


def checks_of(plan: Plan) -> Iterator[Check]:
    from longctx.bench.gpu_check.kernel_checks import kernel_checks  # imports Triton

    yield from kernel_checks(plan)
    yield from model_checks(plan)
    yield Check("bench kernels", partial(_bench, plan))


def run_all(checks: Iterable[Check]) -> int:
    """Run every check, whatever the others do, and return the exit status."""
    outcomes: Counter[str] = Counter()
    first = time.monotonic()
    for check in checks:
        began = time.monotonic()
        try:
            detail = check.run()
            outcome = "FAILED" if detail else "passed"
        except Skipped as reason:
            outcome, detail = "skipped", str(reason)
        except Exception:
            outcome, detail = "FAILED", traceback.format_exc()
        outcomes[outcome] += 1
        print(f"{outcome:8}{time.monotonic() - began:6.1f} s  {check.name}{detail and ': '}{detail}", flush=True)
    counts = ", ".join(f"{outcomes[outcome]} {outcome.lower()}" for outcome in ("passed", "FAILED", "skipped"))
    print(f"{counts}, in {time.monotonic() - first:.0f} s")
    return int(outcomes["FAILED"] > 0)


def _bench(plan: Plan) -> str:
    """At the full plan's sizes, these are the shapes of `yoco_3b`."""
    dim = plan.heads * plan.width
    heads = {"n_self_heads": plan.heads, "n_attn_heads": plan.heads, "n_attn_kv_heads": plan.heads // 3}
    runtime = {"backend": "triton", "compute_dtype": DTYPE_NAMES[plan.half]}
    config = parse_model_config(
        {"family": "yoco", "dim": dim, "hidden_dim": 8 * dim // 3, "n_layers": 2} | heads | runtime
    )
    show_result(compare_kernels(config, plan.device, lengths=plan.bench_lengths), as_json=False)
    return ""
