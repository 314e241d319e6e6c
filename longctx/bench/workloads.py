"""The same work, as longctx does it and as transformers does. Each runs in a process of its own."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longctx.bench.limits import timed
from longctx.bench.sides import Side
from longctx.cache import Cache, KVCache
from longctx.cache.pages import pack
from longctx.config.schema import OptimConfig
from longctx.lit_modules.optimization import new_optimizer
from longctx.loading import load
from longctx.models.quantization import quantizer_for
from longctx.runtime.generation import decode_step
from longctx.runtime.runners import runner_for
from longctx.system.extras import import_extra
from longctx.system.hardware import DTYPES
from longctx.system.imports import naming
from longctx.tasks import Task

_NOISE_CHUNK = 4096  # so that making the noise is not the benchmark's peak of memory


@dataclass(frozen=True)
class Job:
    work: str
    side: Side
    length: int
    batch_size: int
    device: str
    dtype: str  # of the arithmetic
    new_tokens: int
    synthetic_cache: bool  # decode after noise, which spares a large model its prefill
    task: Task


class Measurement(NamedTuple):
    seconds: float
    tokens: list[list[int]] | None = None  # the greedy choices, where the work makes any


class _Longctx:
    def __init__(self, job: Job) -> None:
        with naming(job.side.config.import_paths.values()):  # the command that started this process has allowed them
            self.model = load(job.side.folder, job.side.overrides, device=job.device)

    def loss(self, ids: Tensor) -> Tensor:
        total, count = self.model.loss(ids[:, :-1], ids[:, 1:])
        return total / count

    def prefill(self, ids: Tensor, room: int) -> Tensor:
        return self.model.prefill(ids, cache=self._new_cache(ids.shape[1] + room))

    def fill_with_noise(self, batch: int, length: int, room: int) -> None:
        """Read one token, which shapes the cache, and fill the rest with noise."""
        cache = self._new_cache(length + room)
        self.model.prefill(torch.zeros(batch, 1, dtype=torch.long, device=self.model.device), cache=cache)
        for sequence in cache.sequences:
            for pages in (pages for layer in sequence.layers if isinstance(layer, KVCache) for pages in layer.pages):
                for start in range(1, length, _NOISE_CHUNK):
                    noise = torch.randn(min(_NOISE_CHUNK, length - start), pages.head_dim).to(self.model.device)
                    pages.append(pack(noise, pages.dtype).expand(2, len(pages.group.heads), -1, -1), noise)
            sequence.length = length

    def step(self, token: Tensor) -> Tensor:
        return decode_step(self._runner, self._cache.sequences, token)

    def _new_cache(self, capacity: int) -> Cache:
        self._runner, self._cache = runner_for(self.model), self.model.new_cache(capacity)
        return self._cache


class _Transformers:
    """transformers at its best: SDPA, logits for a prompt's last position only, and no `generate` overhead."""

    def __init__(self, job: Job) -> None:
        import transformers

        transformers.logging.disable_progress_bar()
        dtype = torch.float32 if job.work == "train" else DTYPES[job.dtype]
        options = {"dtype": dtype, "attn_implementation": "sdpa"}
        if quantizer := quantizer_for(job.side.config):
            options |= quantizer.transformers_options(DTYPES[job.dtype])
        self.model = transformers.AutoModelForCausalLM.from_pretrained(job.side.folder, **options)
        self.model.to(job.device)
        self._cache_name = "cache" if "cache" in signature(self.model.forward).parameters else "past_key_values"
        if job.side.config.activation_checkpointing:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})
        if job.side.adapter is not None:
            import peft

            self.model = peft.PeftModel.from_pretrained(self.model, job.side.adapter, is_trainable=True)

    def loss(self, ids: Tensor) -> Tensor:
        return self.model(ids[:, :-1], labels=ids[:, :-1], use_cache=False).loss

    def prefill(self, ids: Tensor, room: int) -> Tensor:
        self._cache: Any = None
        return self._read(ids)

    def fill_with_noise(self, batch: int, length: int, room: int) -> None:
        self.prefill(torch.zeros(batch, 1, dtype=torch.long, device=self.model.device), room)
        for layer in (layer for layer in self._cache.layers if getattr(layer, "keys", None) is not None):
            noise = torch.randn(length - 1, layer.keys.shape[3]).to(layer.keys).expand(*layer.keys.shape[:2], -1, -1)
            layer.update(noise, noise)

    def step(self, token: Tensor) -> Tensor:
        return self._read(token[:, None])

    def _read(self, ids: Tensor) -> Tensor:
        output = self.model(ids, use_cache=True, logits_to_keep=1, **{self._cache_name: self._cache})
        self._cache = output[self._cache_name]
        return output.logits[:, -1]


def import_engine(job: Job) -> None:
    """Import all that the work will, so that none of it counts as the work's memory."""
    torch.optim.AdamW([torch.nn.Parameter(torch.zeros(1))])
    if job.side.adapter is not None:
        import_extra("peft", "finetune", "task=lora")
    if quantizer := quantizer_for(job.side.config):
        quantizer.import_packages()
    if job.side.engine == "transformers":
        import transformers

        transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(transformers.AutoConfig.from_pretrained(job.side.folder))]
    elif job.work != "train":
        import longctx.kernels.cpu.launch  # noqa: F401


def workload(job: Job) -> Callable[[], Measurement]:
    """Build the model, and return the function that does the work once."""
    engine: Any = _Transformers(job) if job.side.engine == "transformers" else _Longctx(job)
    device, generator = torch.device(job.device), torch.Generator().manual_seed(0)
    ids = torch.randint(job.side.config.vocab, (job.batch_size, job.length + 1), generator=generator).to(device)
    if job.work == "train":
        optimizer = new_optimizer(engine.model.train(), OptimConfig())

        def step() -> None:
            with torch.autocast(device.type, DTYPES[job.dtype], enabled=job.dtype != "fp32"):
                loss = engine.loss(ids)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return lambda: Measurement(timed(step, device))

    @torch.inference_mode()
    def prefill() -> Measurement:
        return Measurement(timed(lambda: engine.prefill(ids[:, :-1], 0), device))

    @torch.inference_mode()
    def decode() -> Measurement:
        if job.synthetic_cache:
            engine.fill_with_noise(job.batch_size, job.length, job.new_tokens)
        tokens = [ids[:, -1] if job.synthetic_cache else engine.prefill(ids[:, :-1], job.new_tokens).argmax(-1)]
        tokens[0].tolist()  # waits for a GPU

        def steps() -> None:
            for _ in range(job.new_tokens):
                tokens.append(engine.step(tokens[-1]).argmax(-1))

        seconds = timed(steps, device)
        return Measurement(seconds, None if job.synthetic_cache else torch.stack(tokens, 1).tolist())

    return prefill if job.work == "prefill" else decode
