"""Tries schemas in a process of its own, since some take llguidance minutes, and some overflow its stack.

This file is also that process's program. It imports little, so as to start at once.
"""

import json
import os
import resource
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

CPU_SECONDS, _WALL_SECONDS = 2, 60
_STACK_BYTES = 2**21  # well below that of the thread which compiles a schema that has passed


def first_problem(schemas: list[str]) -> tuple[int, str] | None:
    """Return the index of the first schema that cannot be followed, and the reason."""
    try:
        command = [sys.executable, "-P", __file__]
        trial = subprocess.run(command, input=json.dumps(schemas).encode(), capture_output=True, timeout=_WALL_SECONDS)
    except subprocess.TimeoutExpired:
        return 0, f"it was not compiled within {_WALL_SECONDS} seconds"
    if trial.returncode > 0:
        raise RuntimeError(f"The trial of a schema failed: {trial.stderr.decode(errors='replace')}")
    reasons = [json.loads(line) for line in trial.stdout.splitlines()]
    if any(reasons):
        return len(reasons) - 1, textwrap.shorten(reasons[-1], 300, placeholder=" ...")
    if len(reasons) < len(schemas):
        return len(reasons), f"it nests too deeply, or takes more than {CPU_SECONDS} seconds to compile"
    return None


def _try_each(schemas: list[str]) -> None:
    vocabulary, limits = LLTokenizer("byte"), LLParserLimits(verbose_errors=False)
    for schema in schemas:
        matcher = LLMatcher(vocabulary, f'{{"grammars": [{{"json_schema": {schema}}}]}}', log_level=0, limits=limits)
        matcher.compute_bitmask()
        reason = matcher.get_error().removesuffix("<non-verbose/>").replace("NoExtensionBias", "no value matches it")
        print(json.dumps(reason), flush=True)
        if reason:
            return


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.nice(1)
    threading.stack_size(_STACK_BYTES)
    ThreadPoolExecutor().submit(_try_each, json.load(sys.stdin)).result()
