"""llama.cpp and its fork ik_llama.cpp as peers, each through its own `llama-bench`."""

import json
import logging
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median
from typing import Self

import torch

from longctx.errors import ConfigError, ResourceError
from longctx.system.threads import users_environment

log = logging.getLogger(__name__)

_FORK, _Q8_CACHE = "ik_llama.cpp", "-fa 1 -ctk q8_0 -ctv q8_0"  # a quantized cache needs flash attention
# A peer is timed with each of its settings, and the best counts. With -rtr the fork repacks the weights.
_SETTINGS = {
    "llama.cpp": ("-fa 0", "-fa 1", _Q8_CACHE),
    _FORK: ("-rtr 1 -fa 1", f"-rtr 1 {_Q8_CACHE}", "-rtr 1 -fa 1 -ctk q8_KV -ctv q8_0"),
}
# llama.cpp warms up by reading the whole prompt. Past this length that gains nothing, and doubles the time.
_LONGEST_WARM_UP = 4096


@dataclass(frozen=True)
class LlamaCppResult:
    engine: str
    gguf: str
    settings: str
    length: int
    tokens_per_second: float
    our_speedup: float  # of our fastest side


@dataclass(frozen=True)
class LlamaCpp:
    programs: Sequence[Path]
    files: Sequence[Path]

    @classmethod
    def of(
        cls, programs: Sequence[Path] | None, files: Sequence[Path] | None, batch_sizes: Sequence[int] | None
    ) -> Self | None:
        if not programs and not files:
            return None
        if not programs or not files:
            raise ConfigError("Timing llama.cpp takes both --llama-bench PROGRAM and --gguf FILE.")
        if missing := [path for path in (*programs, *files) if not path.is_file()]:
            raise ConfigError(f"{missing[0]} is not a file. Check the path.")
        if set(batch_sizes or [1]) != {1}:
            raise ConfigError("llama-bench times one sequence. Drop --batch-size.")
        return cls(programs, files)

    def measure(self, work: str, length: int, new_tokens: int, repeats: int, ours: float) -> list[LlamaCppResult]:
        results = []
        for program, file in product(self.programs, self.files):
            engine = _FORK if "--run-time-repack" in _run(program, ["--help"]).stdout else "llama.cpp"
            common = f"{_work(engine, work, length, new_tokens)} -r {repeats} -t {torch.get_num_threads()} -o json"
            speed, settings = _fastest(program, file, common, _SETTINGS[engine])
            results.append(LlamaCppResult(engine, file.name, settings, length, speed, ours / speed))
        return results


def _work(engine: str, work: str, length: int, new_tokens: int) -> str:
    after_prompt = f"-n 0 -gp {length},{new_tokens}" if engine == _FORK else f"-n {new_tokens} -d {length}"
    sizes = f"-p 0 {after_prompt}" if work == "decode" else f"-p {length} -n 0"
    return sizes if engine == _FORK or work == "decode" or length <= _LONGEST_WARM_UP else f"{sizes} --no-warmup"


def _fastest(program: Path, file: Path, common: str, settings: Sequence[str]) -> tuple[float, str]:
    """A peer may crash under one setting on a model that it runs under the others."""
    speeds = []
    for each in settings:
        done = _run(program, ["-m", str(file), *common.split(), *each.split()])
        if done.returncode:
            log.warning("%s failed with %s, which is left out.", program, each)
        else:
            speeds.append((median(json.loads(done.stdout)[0]["samples_ts"]), each))
            log.info("%s: %.1f tokens a second with %s", program, *speeds[-1])
    if not speeds:
        raise ResourceError(f"{program} failed on {file}: {done.stderr.strip()[-300:]}\nCheck the file.")
    return max(speeds)


def _run(program: Path, arguments: Sequence[str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run([program.absolute(), *arguments], capture_output=True, text=True, env=users_environment())
    except OSError as error:
        raise ResourceError(f"{program} cannot be run: {error.strerror}. Name a built llama-bench.") from None
