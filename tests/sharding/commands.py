"""Many commands on the ranks of one launch."""

import json
import sys
from contextlib import redirect_stdout
from io import StringIO

import pytest

from longctx.cli import app
from tests.processes import on_ranks
from tests.shortcuts import take_shortcuts


def run_on_ranks(size, commands):
    """What each of the named commands printed."""
    return on_ranks(size, _run_all, commands)


def _run_all(commands):
    take_shortcuts(pytest.MonkeyPatch())
    outputs = {}
    for name, arguments in commands.items():
        print("Running", name, file=sys.stderr, flush=True)
        with redirect_stdout(StringIO()) as output:
            app([*arguments, "--json"], standalone_mode=False)
        outputs[name] = json.loads(output.getvalue() or "null")
    return outputs


def quick_or_slow(cases, quick):
    return [case if case in quick else pytest.param(*case, marks=pytest.mark.slow) for case in cases]


def selected(request, cases):
    """Those of the cases of `test_training` that pytest has selected."""
    names = {item.name for item in request.session.items if item.path == request.path}
    return [case for case in cases if f"test_training[{'-'.join(case)}]" in names]
