"""Running the checks, and saying how each went, on the terminal and in a report."""

import math
import time
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from longctx.bench.gpu_check.command_checks import command_checks
from longctx.bench.gpu_check.format_checks import format_checks
from longctx.bench.gpu_check.model_checks import compile_check, model_checks
from longctx.bench.gpu_check.plan import Check, Plan, Skipped
from longctx.bench.gpu_check.report import describe_machine, reporting_to
from longctx.bench.kernels import compare_kernels
from longctx.display.console import show_error, show_messages
from longctx.display.results import show_result
from longctx.models.registry import parse_model_config
from longctx.system.hardware import DTYPE_NAMES

REPORT = Path("gpu-check-report.txt")
# No check starts after this. The rest of ten minutes is for the one that is running.
_SECONDS_TO_START_CHECKS = 480


def main(only: str = "") -> int:
    """Run the checks whose names have the text `only`."""
    if not torch.cuda.is_available():
        show_error(f"gpu-check needs a GPU, and PyTorch {torch.__version__} sees none. Nothing was checked.")
        return 1
    if missing := [name for name in ("triton", "numba") if find_spec(name) is None]:
        show_error(f"gpu-check needs {' and '.join(missing)}, which `make install` installs. Nothing was checked.")
        return 1
    plan = Plan(torch.device("cuda", torch.cuda.current_device()))
    if not (checks := named(checks_of(plan), only)):
        show_error(f"No check has {only!r} in its name. Without ONLY, the report names them all.")
        return 1
    return run_and_report(checks, plan.device)


def named(checks: Iterable[Check], text: str) -> list[Check]:
    return [check for check in checks if text.lower() in check.name.lower()]


def run_and_report(checks: Iterable[Check], device: torch.device) -> int:
    show_messages()
    with reporting_to(REPORT):
        print(describe_machine(device))
        status = run_all(checks, _SECONDS_TO_START_CHECKS)
    print(f"The report is {REPORT}. It has all of the above, and no host name or home folder.")
    return status


def checks_of(plan: Plan) -> Iterator[Check]:
    """The kernels come first: all else depends on them, and the time may run out."""
    from longctx.bench.gpu_check.kernel_checks import kernel_checks  # imports Triton

    yield from kernel_checks(plan)
    yield from model_checks(plan)
    yield from format_checks(plan)
    if plan.whole_runs:
        yield from command_checks(plan)
    yield Check("bench kernels", partial(_bench, plan))
    if plan.whole_runs:
        yield compile_check(plan)


def run_all(checks: Iterable[Check], seconds: float = math.inf) -> int:
    """Run every check that can start within `seconds`, whatever the others do, and return the exit status."""
    outcomes: Counter[str] = Counter()
    first = time.monotonic()
    for check in checks:
        began = time.monotonic()
        try:
            if began - first > seconds:
                raise Skipped("the time is up; a second run finds the kernels compiled, and gets further")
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
