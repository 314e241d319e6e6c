"""Runs many commands on the ranks of one launch, since starting those takes longer than all of the commands."""

import json
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import pytest

from longctx.cli import app
from longctx.sharding import ranks
from tests.shortcuts import take_shortcuts

if __name__ == "__main__":
    take_shortcuts(pytest.MonkeyPatch())
    outputs = {}
    for name, arguments in json.loads(Path(sys.argv[1]).read_text()).items():
        print("Running", name, file=sys.stderr, flush=True)
        with redirect_stdout(StringIO()) as output:
            app([*arguments, "--json"], standalone_mode=False)
        if ranks.rank() == 0:
            outputs[name] = json.loads(output.getvalue())
    if ranks.rank() == 0:
        Path(sys.argv[1]).write_text(json.dumps(outputs))
    ranks.leave(0)
