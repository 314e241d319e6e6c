import sys
from pathlib import Path

import pytest

from longctx.bench.llama_cpp import LlamaCpp
from longctx.errors import LongctxError

# Stands in for llama-bench. It is fastest with flash attention and a plain cache.
PROGRAM = """
import json, sys
line = " ".join(sys.argv[1:])
if line == "--help":
    sys.exit(print("-rtr, --run-time-repack" if "ik" in sys.argv[0].rsplit("/")[-1] else "-m, --model"))
print(line, file=open("calls", "a"))
if "broken" in line or ("experts" in line and "-fa 1" in line):
    sys.exit("failed to load model")
speed = 20 if "-ctk" in line else 40 if "-fa 1" in line else 10
print(json.dumps([{"samples_ts": [1, speed, 99]}]))
"""


def peer(gguf, name="llama-bench"):
    program = Path(name)
    program.write_text(f"#!{sys.executable}{PROGRAM}")
    program.chmod(0o755)
    Path(gguf).touch()
    return LlamaCpp.of([program], [Path(gguf)], None)


def test_its_best_setting_counts_at_our_lengths():
    (result,) = peer("m.gguf").measure("decode", 512, 64, 3, ours=60)
    assert (result.settings, result.tokens_per_second, result.our_speedup) == ("-fa 1", 40, 1.5)
    assert Path("calls").read_text().count("-m m.gguf -p 0 -n 64 -d 512 -r 3") == 3


def test_the_fork_repacks_its_weights_and_decodes_after_a_prompt():
    (result,) = peer("m.gguf", "ik-bench").measure("decode", 512, 64, 3, ours=60)
    assert (result.engine, result.settings) == ("ik_llama.cpp", "-rtr 1 -fa 1")
    assert Path("calls").read_text().count("-m m.gguf -p 0 -n 0 -gp 512,64 -r 3") == 3


def test_a_setting_that_crashes_is_left_out():
    (result,) = peer("experts.gguf").measure("prefill", 512, 0, 1, ours=60)
    assert (result.settings, result.our_speedup) == ("-fa 0", 6)


def test_its_failure_and_missing_files_are_named():
    with pytest.raises(LongctxError, match="failed to load model"):
        peer("broken.gguf").measure("prefill", 512, 0, 1, ours=60)
    with pytest.raises(LongctxError, match=r"none\.gguf is not a file"):
        LlamaCpp.of([Path("llama-bench")], [Path("none.gguf")], None)
    with pytest.raises(LongctxError, match="takes both"):
        LlamaCpp.of(None, [Path("broken.gguf")], None)
