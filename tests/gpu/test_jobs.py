"""Training, loading and serving on the simulated GPU."""

import logging
from itertools import pairwise

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.accelerators import CPUAccelerator

from longctx.checkpoints.huggingface import write_hf
from longctx.config.mesh import Mesh
from longctx.conversion import save_checkpoint
from longctx.display.console import show_messages
from longctx.inference import EngineConfig, GenerationConfig, Stops
from longctx.inference.jobs import Job
from longctx.inference.replies import Reply, choose
from longctx.lit_modules import LanguageModelModule, SparseOPTModule
from longctx.loading import load_tokenizer
from longctx.loading.distributed import build_on_ranks
from longctx.loading.sources import open_with
from longctx.runtime.prefill import plan_chunks
from longctx.runtime.sampling import Sampling
from longctx.sharding.strategy import new_strategy
from tests.helpers import random_ids, saved, tiny_model
from tests.simulated_gpu import GPU, on_simulated_gpu, record
from tests.tuning import QUICK, base_model, chats, write_records


class AnyDevice(CPUAccelerator):
    def setup_device(self, device): ...


def fit(module_class, model):
    """The syncs of each of two steps' three micro-batches, and the bytes that reach the host afterwards."""
    marks = []

    class Marks(Callback):
        def on_train_batch_end(self, *_):
            marks.append(len(record.syncs))

        def on_train_end(self, *_):
            record.bytes_to_host = 0

    ids, mask = random_ids(2, 12), torch.arange(12) < torch.tensor([[12], [7]])
    batch = {"input_ids": ids, "labels": ids, "attention_mask": mask, "document_ids": torch.arange(24).view(2, 12) // 5}
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    options = {"max_steps": 2, "accumulate_grad_batches": 3, "callbacks": [Marks()], "limit_val_batches": 0, **quiet}
    trainer = Trainer(accelerator=AnyDevice(), strategy=new_strategy(Mesh(), GPU), **options)
    trainer.fit(module_class(model), torch.utils.data.DataLoader([batch] * 6, None))
    return [record.syncs[start:stop] for start, stop in pairwise(marks)], record.bytes_to_host


@pytest.mark.parametrize(("module_class", "variant"), [(LanguageModelModule, "yoco"), (SparseOPTModule, "opt")])
def test_a_fit_syncs_once_a_micro_batch_and_leaves_the_model_on_the_gpu(module_class, variant):
    syncs, bytes_to_host = on_simulated_gpu(fit, module_class, saved(tiny_model(variant), "model"))
    # The optimizer's step, which ends every third, reads the loss and the gradients' norm.
    assert list(map(len, syncs)) == [1, 3, 1, 1, 3], syncs
    assert bytes_to_host < 100


def loaded(cases):
    torch.cuda.device_count = lambda: 1
    models = [build_on_ranks(open_with(source, overrides), "cuda") for source, *overrides in cases]
    sizes = (
        [chunk.start for chunk in plan_chunks(models[0], 0, 20_000)[1:]],
        EngineConfig(device="cuda").tokens_per_batch,
    )
    return [model.compute_dtype for model in models], sizes


def test_what_we_trained_runs_in_bf16_in_pieces_that_fill_a_gpu(cli, tmp_path):
    save_checkpoint(open_with(base_model(), []), tmp_path / "published", force=False, write=write_hf)
    write_records("chats.jsonl", chats())
    tuning = ["task=lora", "checkpoint=published", "data.path=chats.jsonl", "trainer.max_steps=1", "run_dir=adapter"]
    assert cli("train", *QUICK, *tuning).status == 0
    narrowed = [("base",), ("adapter",), ("adapter", "adapter.merge=false"), ("base", "model.quantization=int8")]
    kept = [("published",), ("base", "model.dtype=fp32"), ("base", "model.compute_dtype=fp32")]
    dtypes, sizes = on_simulated_gpu(loaded, narrowed + kept)
    assert dtypes == [torch.bfloat16] * len(narrowed) + [torch.float32] * len(kept)
    assert sizes == ([8192, 16384], 16384)


def served_step(device=GPU):
    tokenizer, events = load_tokenizer("base"), []
    config = GenerationConfig(5, Sampling(temperature=1.0, top_p=0.9), Stops())
    model, jobs = tiny_model("llama").to(device), [Job([1], config, top_logprobs=top) for top in (None, 0, 3)]
    replies = [Reply(job, events.append, tokenizer, None, 0, model) for job in jobs]
    logits = torch.randn(3, 96).to(device)
    record.reset()
    choose(replies, logits)
    return record.syncs, len(events)


def test_the_server_syncs_once_for_all_replies_of_a_step():
    base_model()
    syncs, events = on_simulated_gpu(served_step)
    assert (len(syncs), events) == (1, 3), syncs


def test_a_kernels_warning_is_shown_on_every_rank(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setenv("RANK", "3")
        show_messages()
        logging.getLogger("longctx.kernels.backend").warning("Triton failed")
        logging.getLogger("longctx.data").warning("all ranks say this")
    show_messages()
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Warning on ")
    assert line.endswith(": Triton failed")
