"""vLLM as an engine. It is given an export of the model, and token ids, so that tokenizing stays ours."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.huggingface import write_hf
from longctx.data.samples import Sample
from longctx.errors import ConfigError
from longctx.inference.engine import EngineConfig, GenerationConfig
from longctx.kernels import IGNORE
from longctx.models.config import ModelConfig
from longctx.models.llama.config import LlamaConfig
from longctx.models.registry import derived_seed
from longctx.system.extras import import_extra
from longctx.system.hardware import DTYPE_NAMES, DTYPES

_MEMORY_SHARE = 0.9


class VllmEngine:
    samples_rows_apart = True

    def __init__(self, checkpoint: Checkpoint, engine_config: EngineConfig, folder: Path) -> None:
        """The export goes into the empty `folder`, which has to outlive the engine."""
        plain = checkpoint.merged()
        _check_supported(config := plain.config, engine_config.vllm_len)
        # A fork, which is its default, can hang once the export has started OpenMP's threads.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # stdout is for the result
        self._vllm = import_extra("vllm", "vllm", "--engine vllm")
        write_hf(replace(plain, open_tokenizer=lambda: None, generation={}), folder)
        chosen = DTYPES.get(config.compute_dtype) or DTYPES.get(config.dtype)
        self._llm = self._vllm.LLM(
            model=str(folder),
            skip_tokenizer_init=True,
            dtype="auto" if chosen is None else str(chosen).removeprefix("torch."),
            gpu_memory_utilization=engine_config.vllm_mem or _MEMORY_SHARE,
            tensor_parallel_size=engine_config.world_size,
            max_model_len=engine_config.vllm_len,
            disable_custom_all_reduce=engine_config.vllm_disable_ar,
        )
        settled = self._llm.llm_engine.model_config
        self.dtype, self._longest = DTYPE_NAMES[settled.dtype], settled.max_model_len
        self.approximations = config.approximations

    def stream(
        self, prompts: Sequence[list[int]], config: GenerationConfig, progress: Callable[[int], object] | None = None
    ) -> Iterator[Sequence[int]]:
        """vLLM's offline interface gives all tokens at once. A row that is shorter than others has stopped."""
        return zip_longest(*self._generate(prompts, config), fillvalue=-1)

    def losses(self, samples: Sequence[Sample]) -> list[NDArray[np.float64]]:
        # The last target is no input, but vLLM scores only what is in the prompt.
        prompts = [[*sample.input_ids.tolist(), max(int(sample.targets[-1]), 0)] for sample in samples]
        outputs = self._run(prompts, max_tokens=1, temperature=0, prompt_logprobs=0)
        return [
            np.array(
                [
                    0.0 if target == IGNORE else -found[target].logprob
                    for found, target in zip(output.prompt_logprobs[1:], sample.targets.tolist(), strict=True)
                ]
            )
            for sample, output in zip(samples, outputs, strict=True)
        ]

    def _generate(self, prompts: Sequence[list[int]], config: GenerationConfig) -> list[list[int]]:
        if config.max_new_tokens == 0:
            return [[] for _ in prompts]
        sampling = config.sampling
        outputs = self._run(
            prompts,
            max_tokens=config.max_new_tokens,
            temperature=0 if sampling.greedy else sampling.temperature or 1.0,
            top_k=sampling.top_k or 0,
            top_p=sampling.top_p or 1.0,
            repetition_penalty=sampling.repetition_penalty or 1.0,
            seed=sampling.seed,
            stop_token_ids=sorted(config.stops.token_ids),
            ignore_eos=True,  # stop_ids has it, if it is wanted
        )
        return [list(output.outputs[0].token_ids) for output in outputs]

    def _run(self, prompts: Sequence[list[int]], seed: int | None = None, **settings: Any) -> list[Any]:
        if (needed := max(map(len, prompts)) + settings["max_tokens"]) > self._longest:  # it would cut the answer short
            raise ConfigError(
                f"This needs {needed:,} positions, and vLLM has {self._longest:,}. "
                "Lower --window, --max-length or --max-new-tokens, or raise --vllm-len."
            )
        seeds = [derived_seed(seed, row) if row and seed is not None else seed for row in range(len(prompts))]
        parameters = [self._vllm.SamplingParams(detokenize=False, seed=own, **settings) for own in seeds]
        return self._llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], parameters, use_tqdm=False)


def _check_supported(config: ModelConfig, max_length: int | None) -> None:
    """Refuse what vLLM would ignore or compute otherwise, before the export is written."""
    ignored = {
        "model.quantization": config.is_quantized,
        "model.cache_dtype": config.resolved_cache_dtype != "auto",
        "model.sparse_attention": config.sparse_attention,
        "model.eviction": config.eviction is not None,
        "model.speculation": config.speculation != "none",
        "model.device_map": config.device_map != "none",
        "model.sparse": config.decodes_sparsely,
    }
    if isinstance(config, LlamaConfig):
        ignored |= {"model.beacon": config.beacon is not None, "model.compression": config.compression is not None}
    if names := [name for name, is_set in ignored.items() if is_set]:
        raise ConfigError(f"vLLM would ignore {' and '.join(names)}. Turn that off, or drop --engine vllm.")
    if not (isinstance(config, LlamaConfig) and config.depends_on_call_length):
        return
    # Up to the unscaled length, vLLM's LongRoPE has the short factors, as ours has.
    if config.rope_method == "dynamic" or (max_length or 0) > config.unscaled_length:
        raise ConfigError(
            f"Under model.rope_method={config.rope_method} the frequencies follow a text's length, and vLLM fixes "
            "them for its longest. Drop --engine vllm, or use model.rope_method=yarn."
        )
