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
from longctx.bench.llama_cpp import LlamaCpp, LlamaCppResult
from longctx.bench.sides import benchmarked_model, benchmarked_task, with_adapters, write_sides
from longctx.bench.worker import Worker
from longctx.bench.workloads import Job, Measurement
from longctx.errors import ConfigError
from longctx.loading.fast import fast_overrides
from longctx.models.llama.beacon_config import beacon_of
from longctx.models.registry import meta_model
from longctx.planning.work import decode_bytes, prefill_flops, training_flops_per_token
from longctx.system.hardware import DTYPE_NAMES, DTYPES, available_memory, describe, pick_device, training_dtype

log = logging.getLogger(__name__)

_DEFAULT_LENGTHS = {"train": [2048, 8192], "prefill": [4096, 32768], "decode": [896]}
_DEFAULT_BATCH_SIZES = {"train": [1], "prefill": [1], "decode": [1, 4]}


@dataclass(frozen=True)
class Result:
    engine: str
    family: str
    sparse: bool | None
    weights: str
    quantization: str | None
    length: int
    batch: int
    tokens_per_second: float
    speedup: float | None  # over the peer
    peak_bytes: int
    memory_ratio: float | None  # to the peer's
    share_of_limit: float
    same_tokens: bool | None  # as the peer, where it has the same weights
    over_dense: float | None  # a sparse model's speed-up over our dense path
    traffic_allows: float | None  # what that would be, if only the bytes read counted


@dataclass(frozen=True)
class Comparison:
    work: str
    model: str
    cache: str | None
    hardware: str
    arithmetic: str
    matmul_flops_per_second: float | None
    read_bytes_per_second: float | None
    results: list[Result]
    llama_cpp: list[LlamaCppResult] | None = None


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
    fast: bool = False,
    new_tokens: int = 64,
    synthetic_cache: bool = False,
    llama_cpp: LlamaCpp | None = None,
) -> Comparison:
    batch_sizes = [1] if llama_cpp else batch_sizes
    lengths, batch_sizes = lengths or _DEFAULT_LENGTHS[work], batch_sizes or _DEFAULT_BATCH_SIZES[work]
    longest, where = max(lengths) + new_tokens * (work == "decode"), pick_device(device, allow_mps=False)
    task, overrides = benchmarked_task(work, overrides)
    chosen = benchmarked_model(checkpoint, overrides, longest)
    if fast:
        chosen = chosen.with_overrides(fast_overrides(chosen, overrides, device))
    if work == "train":
        task.check_quantization(chosen.config)
    if synthetic_cache and (beacon_of(chosen.config) or chosen.config.resolved_eviction):
        raise ConfigError(
            "What beacons or eviction keep depends on the text, so noise cannot stand in. Drop --synthetic-cache."
        )
    meta_model(chosen.config).check_length(longest)
    dtype: str = chosen.config.compute_dtype
    if dtype == "auto":
        dtype = DTYPE_NAMES[training_dtype("auto", where)] if where.type == "cuda" else "fp32"
    limit = read_rate(where) if work == "decode" else matmul_rate(where, DTYPES[dtype])

    results, theirs = list[Result](), list[LlamaCppResult]()
    with TemporaryDirectory(prefix="longctx-bench-") as folder:
        sides = with_adapters(write_sides(chosen, work, where, dtype, Path(folder), peer=peer), task)
        for length, batch in product(lengths, batch_sizes):
            log.info("Timing %s at length %d, batch %d", work, length, batch)
            jobs = [
                Job(work, side, length, batch, str(where), dtype, new_tokens, synthetic_cache, task) for side in sides
            ]
            if work != "decode" or _held_bytes(jobs) < available_memory(where):
                measured = _measure_interleaved(jobs, repeats)
            else:
                log.info("The sides do not fit in memory together, so each runs alone")
                measured = [_measure_interleaved([job], repeats)[0] for job in jobs]
            results += _results(jobs, measured, limit)
            if llama_cpp is not None:
                ours = max(each.tokens_per_second for each in results[-len(sides) :] if each.engine == "longctx")
                theirs += llama_cpp.measure(work, length, new_tokens, repeats, ours)
    flops, reading = (None, limit) if work == "decode" else (limit, None)
    name = chosen.name + (" with random routers" if checkpoint is None and chosen.config.decodes_sparsely else "")
    cache = "synthetic" if synthetic_cache else None
    return Comparison(work, name, cache, describe(where), dtype, flops, reading, results, theirs or None)


def _held_bytes(jobs: Sequence[Job]) -> float:
    """About what decoding takes on all sides: each holds what a dense step reads, and some room to work."""
    return 1.3 * len(jobs) * max(_minimum_work(job) / job.new_tokens for job in jobs)


def _measure_interleaved(jobs: Sequence[Job], repeats: int) -> list[tuple[Measurement, int]]:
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


def _results(jobs: Sequence[Job], measured: Sequence[tuple[Measurement, int]], limit: float) -> list[Result]:
    (peer, peer_peak), has_peer = measured[-1], jobs[-1].side.engine == "transformers"
    dense = {
        job.side.weights: (own.seconds, _minimum_work(job))
        for job, (own, _) in zip(jobs, measured, strict=True)
        if job.side.engine == "longctx" and not job.side.config.decodes_sparsely
    }
    results = []
    for job, (own, peak) in zip(jobs, measured, strict=True):
        side, sparse, least = job.side, job.side.config.decodes_sparsely, _minimum_work(job)
        comparable = has_peer and own.tokens is not None and side.config.stored() == jobs[-1].side.config.stored()
        result = Result(
            engine=side.engine,
            family=side.config.family,
            sparse=sparse or None,
            weights=side.weights,
            quantization=side.config.quantization if side.config.is_quantized else None,
            length=job.length,
            batch=job.batch_size,
            tokens_per_second=job.batch_size * (job.new_tokens if job.work == "decode" else job.length) / own.seconds,
            speedup=peer.seconds / own.seconds if has_peer else None,
            peak_bytes=peak,
            memory_ratio=peak / max(peer_peak, 1) if has_peer else None,
            share_of_limit=least / own.seconds / limit,
            same_tokens=own.tokens == peer.tokens if comparable else None,
            over_dense=dense[side.weights][0] / own.seconds if sparse else None,
            traffic_allows=dense[side.weights][1] / least if sparse else None,
        )
        results.append(result)
    return results


def _minimum_work(job: Job) -> float:
    """The FLOPs that the work needs or, for decoding, the bytes that it must read."""
    model = meta_model(job.side.config)
    if job.work == "train":
        return job.batch_size * job.length * training_flops_per_token(model, job.length, job.task)
    if job.work == "prefill":
        return job.batch_size * prefill_flops(model, job.length)
    context = job.length + job.new_tokens // 2
    return job.new_tokens * decode_bytes(model, context, job.batch_size, DTYPES[job.side.weights], DTYPES[job.dtype])
