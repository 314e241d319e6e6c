"""vLLM needs a GPU. In its place stands a module with its interface, which runs the export in transformers."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from tests.tuning import QUICK, base_model, chats, read_lines, write_records

VLLM = ["--engine", "vllm"]


def sampling_params(
    *,
    detokenize,
    max_tokens,
    temperature,
    top_k=0,
    repetition_penalty=1.0,
    top_p=1.0,
    seed=None,
    stop_token_ids=(),
    ignore_eos=False,
    prompt_logprobs=None,
):
    return SimpleNamespace(**locals())


class Llm:
    def __init__(
        self,
        model,
        *,
        skip_tokenizer_init,
        dtype,
        gpu_memory_utilization,
        tensor_parallel_size,
        max_model_len,
        disable_custom_all_reduce,
    ):
        type(self).started = SimpleNamespace(**locals())
        type(self).calls, type(self).start_method = [], os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "fork")
        self._model = transformers.AutoModelForCausalLM.from_pretrained(model)
        longest = max_model_len or self._model.config.max_position_embeddings
        self.llm_engine = SimpleNamespace(model_config=SimpleNamespace(dtype=torch.float32, max_model_len=longest))

    @torch.no_grad()
    def generate(self, prompts, sampling_params, *, use_tqdm):
        type(self).sampled = sampling_params[0]
        self.calls.append([each.seed for each in sampling_params])
        pairs = zip(prompts, sampling_params, strict=True)
        return [self._answer(prompt["prompt_token_ids"], settings) for prompt, settings in pairs]

    def _answer(self, ids, settings):
        new = []
        while len(new) < settings.max_tokens and set(new).isdisjoint(settings.stop_token_ids):
            log_probs = self._model(torch.tensor([ids + new])).logits[0].log_softmax(-1)
            new.append(int(log_probs[-1].argmax()))
        found = [
            {token: SimpleNamespace(logprob=float(row[token]))} for token, row in zip(ids[1:], log_probs, strict=False)
        ]
        asked = [None, *found] if settings.prompt_logprobs is not None else None
        return SimpleNamespace(outputs=[SimpleNamespace(token_ids=new)], prompt_logprobs=asked)


@pytest.fixture(autouse=True)
def _stand_in(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(LLM=Llm, SamplingParams=sampling_params))
    monkeypatch.setattr(os, "environ", {name: x for name, x in os.environ.items() if not name.startswith("VLLM")})
    base_model()
    write_records("chats.jsonl", chats())


def test_enable_vllm_generates_and_scores_an_adapter_as_our_engine_does(cli):
    tuning = ["task=lora", "checkpoint=base", "data.path=chats.jsonl", "task.lora.extra_params=lm_head"]
    assert cli("train", *QUICK, *tuning, "trainer.max_steps=12").status == 0

    def both(*command):
        return [cli(*command, *engine, "--json").json for engine in ([], VLLM)]

    ours, theirs = both("generate", "--chat", "--prompt", "cow?", "--max-new-tokens", 20)
    assert (theirs["token_ids"], theirs["finish_reason"]) == (ours["token_ids"], "stop")
    for name, engine in {"ours": [], "theirs": VLLM}.items():
        assert cli("eval", "generation", "--max-new-tokens", 6, "--result-dir", name, *engine).status == 0
    assert read_lines("ours/validation_records.result.jsonl") == read_lines("theirs/validation_records.result.jsonl")
    ours, theirs = both("eval", "generation", "--method", "perplexity")
    assert theirs["metrics"] == pytest.approx(ours["metrics"], rel=1e-4)
    ours, theirs = both("eval", "perplexity", "--window", 8, "--stride", 3)
    assert theirs["perplexity"] == pytest.approx(ours["perplexity"], rel=1e-4)


def test_vllm_mem_vllm_tp_vllm_len_vllm_disable_ar_and_sampling_reach_it(cli):
    def run(*options):
        assert (
            cli("generate", "--checkpoint", "base", "--prompt", "a", "--max-new-tokens", 2, *VLLM, *options).status == 0
        )
        engine, sampling = Llm.started, Llm.sampled
        return [
            (engine.gpu_memory_utilization, engine.tensor_parallel_size, engine.max_model_len),
            (engine.disable_custom_all_reduce, engine.dtype, sampling.temperature, sampling.top_p),
        ]

    assert run() == [(0.9, 1, None), (False, "auto", 0, 1)]
    options = ["--vllm-mem", 0.5, "--world-size", 2, "--vllm-len", 99, "--vllm-disable-ar", "model.dtype=bf16"]
    assert run(*options, "--top-p", 0.3) == [(0.5, 2, 99), (True, "bfloat16", 1, 0.3)]


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("--checkpoint base --vllm-mem 0.5", "without --engine vllm"),
        ("--checkpoint base --engine vllm --vllm-len 8", "raise --vllm-len"),
        ("--checkpoint base --engine vllm --device cpu", "vLLM places itself"),
        ("--checkpoint base --engine vllm model.load_in_4_bit=true", "vLLM would ignore"),
        ("--checkpoint base --engine vllm model.cache_dtype=int8", "would ignore model.cache_dtype"),
        ("--checkpoint base --engine vllm model.beacon.window=8 model.beacon.ratio=4", "would ignore model.beacon"),
        ("--checkpoint base --engine vllm model.compression.window=8", "would ignore model.compression"),
        ("--checkpoint base --engine vllm model.rope_method=dynamic model.rope_factor=2", "vLLM fixes them"),
        ("model=yoco_tiny tokenizer=bytes --engine vllm", "no class for this yoco model"),
    ],
)
def test_what_it_cannot_do_is_refused(cli, options, advice):
    assert advice in cli("generate", "--prompt", "a", *options.split()).error


def test_it_is_spawned_and_gets_the_length_that_yarn_reaches(cli):
    yarn = ["model.max_position_embeddings=16", "model.rope_method=yarn", "model.rope_factor=4"]
    command = ["generate", "--checkpoint", "base", "--prompt", "the long dark sea " * 2, "--max-new-tokens", 4, *yarn]
    assert cli(*command, *VLLM, "--json").json["token_ids"] == cli(*command, "--json").json["token_ids"]
    assert Llm.start_method == "spawn"


def test_it_gets_all_requests_at_once_and_a_seed_for_each(cli):
    options = ["--checkpoint", "base", "--data", "chats.jsonl", "--max-new-tokens", 1, "--temperature", 1]
    assert cli("eval", "generation", *options, *VLLM).status == 0
    (seeds,) = Llm.calls
    assert len(set(seeds)) == len(seeds) == len(chats())
    Path("text.txt").write_text("the long dark sea " * 300)
    assert cli("eval", "perplexity", "--checkpoint", "base", "--data", "text.txt", "--window", 500, *VLLM).status == 0
    assert len(Llm.calls) == 1


def test_without_the_package(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert "longctx[vllm]" in cli("generate", "--checkpoint", "base", "--prompt", "a", *VLLM).error
