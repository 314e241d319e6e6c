"""One benchmark: every side at every size, taking turns, against the peer and the machine's limit."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from longctx.bench.limits import matmul_rate, read_rate
from longctx.bench.sides import Side, benchmarked_model, write_sides
from longctx.bench.worker import Worker
from longctx.bench.workloads import DECODED_TOKENS, Job, Measurement
from longctx.hardware import DTYPE_NAMES, DTYPES, describe, pick_device, training_dtype
from longctx.models.registry import skeleton
from longctx.planning.work import decode_bytes, prefill_flops, training_flops_per_token

log = logging.getLogger(__name__)

_DEFAULT_LENGTHS = {"train": [2048, 8192], "prefill": [4096, 32768], "decode": [896]}
_DEFAULT_BATCH_SIZES = {"train": [1], "prefill": [1], "decode": [1, 4]}


@dataclass(frozen=True)
class Result:
    engine: str
    family: str
    weights: str
    length: int
    batch: int
    tokens_per_second: float
    speedup: float | None  # over the peer
    peak_bytes: int
    memory_ratio: float | None  # to the peer's
    share_of_limit: float
    same_tokens: bool | None  # as the peer, where it has the same weights


@dataclass(frozen=True)
class Comparison:
    work: str
    model: str
    hardware: str
    arithmetic: str
    matmul_flops_per_second: float | None
    read_bytes_per_second: float | None
    results: list[Result]


def compare(
    work: str,
    checkpoint: str | None,
    overrides: Sequence[str],
    *,
    lengths: Sequence[int] | None,
    batch_sizes: Sequence[int] | None,
    repeats: int,
    peer: bool,
    device: str,
) -> Comparison:
    lengths, batch_sizes = lengths or _DEFAULT_LENGTHS[work], batch_sizes or _DEFAULT_BATCH_SIZES[work]
    longest, where = max(lengths) + DECODED_TOKENS * (work == "decode"), pick_device(device)
    chosen = benchmarked_model(checkpoint, overrides, longest)
    skeleton(chosen.config).check_length(longest)
    dtype: str = chosen.config.compute_dtype
    if dtype == "auto":
        dtype = DTYPE_NAMES[training_dtype("auto", where)] if where.type == "cuda" else "fp32"
    limit = read_rate(where) if work == "decode" else matmul_rate(where, DTYPES[dtype])

    results = []
    with TemporaryDirectory(prefix="longctx-bench-") as folder:
        sides = write_sides(chosen, work, where, dtype, Path(folder), peer=peer)
        for length, batch in product(lengths, batch_sizes):
            log.info("Timing %s at length %d, batch %d", work, length, batch)
            sizes = length, batch, chosen.config.vocab
            jobs = [Job(work, side.engine, side.folder, side.overrides, *sizes, str(where), dtype) for side in sides]
            results += _results(sides, jobs, _take_turns(jobs, repeats), limit)
    flops, reading = (None, limit) if work == "decode" else (limit, None)
    return Comparison(work, chosen.name, describe(where), dtype, flops, reading, results)


def _take_turns(jobs: Sequence[Job], repeats: int) -> list[tuple[Measurement, int]]:
    """Each job's median time and its peak memory. Taking turns spreads a machine's noise over all sides."""
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(job)) for job in jobs]
        for worker in workers:
            worker.warm_up()
        rounds = [[worker.measure() for worker in workers] for _ in range(repeats)]
        return [
            (Measurement(median(each.seconds for each in own), own[0].tokens), worker.peak_bytes())
            for worker, own in zip(workers, zip(*rounds, strict=True), strict=True)
        ]


def _results(
    sides: Sequence[Side], jobs: Sequence[Job], measured: Sequence[tuple[Measurement, int]], limit: float
) -> list[Result]:
    (peer, peer_peak), has_peer = measured[-1], sides[-1].engine == "transformers"
    results = []
    for side, job, (own, peak) in zip(sides, jobs, measured, strict=True):
        comparable = has_peer and own.tokens is not None and side.config.family == sides[-1].config.family
        result = Result(
            engine=side.engine,
            family=side.config.family,
            weights=side.weights,
            length=job.length,
            batch=job.batch_size,
            tokens_per_second=job.batch_size * (DECODED_TOKENS if job.work == "decode" else job.length) / own.seconds,
            speedup=peer.seconds / own.seconds if has_peer else None,
            peak_bytes=peak,
            memory_ratio=peak / max(peer_peak, 1) if has_peer else None,
            share_of_limit=_least_work(side, job) / own.seconds / limit,
            same_tokens=own.tokens == peer.tokens if comparable else None,
        )
        results.append(result)
    return results


def _least_work(side: Side, job: Job) -> float:
    """The FLOPs that the work needs or, for decoding, the bytes that it must read."""
    model = skeleton(side.config)
    if job.work == "train":
        return job.batch_size * job.length * training_flops_per_token(model, job.length)
    if job.work == "prefill":
        return job.batch_size * prefill_flops(model, job.length)
    context = job.length + DECODED_TOKENS // 2
    return DECODED_TOKENS * decode_bytes(model, context, job.batch_size, DTYPES[side.weights], DTYPES[job.dtype])
