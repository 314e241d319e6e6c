"""llama.cpp as a peer, through its own `llama-bench`."""

import json
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Self

import torch

from longctx.errors import ConfigError, ResourceError

# It is timed with each of these, and the best counts. A quantized cache needs its flash attention.
_SETTINGS = {"prefill": ("-fa 0", "-fa 1"), "decode": ("-fa 0", "-fa 1", "-fa 1 -ctk q8_0 -ctv q8_0")}


@dataclass(frozen=True)
class LlamaCppResult:
    gguf: str
    settings: str
    length: int
    tokens_per_second: float
    our_speedup: float  # of our fastest side


@dataclass(frozen=True)
class LlamaCpp:
    program: Path
    files: Sequence[Path]

    @classmethod
    def of(cls, program: Path | None, files: Sequence[Path] | None, batch_sizes: Sequence[int] | None) -> Self | None:
        if program is None and not files:
            return None
        if program is None or not files:
            raise ConfigError("Timing llama.cpp takes both --llama-bench PROGRAM and --gguf FILE.")
        if missing := [path for path in (program, *files) if not path.is_file()]:
            raise ConfigError(f"{missing[0]} is not a file. Check the path.")
        if set(batch_sizes or [1]) != {1}:
            raise ConfigError("llama-bench times one sequence. Drop --batch-size.")
        return cls(program, files)

    def measure(self, work: str, length: int, new_tokens: int, repeats: int, ours: float) -> list[LlamaCppResult]:
        sizes = f"-p 0 -n {new_tokens} -d {length}" if work == "decode" else f"-p {length} -n 0"
        common, results = f"{sizes} -r {repeats} -t {torch.get_num_threads()} -o json", []
        for file in self.files:
            speed, settings = max((self._speed(file, f"{common} {each}"), each) for each in _SETTINGS[work])
            results.append(LlamaCppResult(file.name, settings, length, speed, ours / speed))
        return results

    def _speed(self, file: Path, arguments: str) -> float:
        done = subprocess.run([self.program.absolute(), "-m", file, *arguments.split()], capture_output=True, text=True)
        if done.returncode:
            raise ResourceError(f"{self.program} failed on {file}: {done.stderr.strip()[-300:]}\nCheck the file.")
        return median(json.loads(done.stdout)[0]["samples_ts"])
