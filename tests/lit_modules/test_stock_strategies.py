"""Two ranks under Lightning's own strategies give the losses of one process."""

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy

import longctx
from tests.helpers import assert_close, saved, tiny_model
from tests.lit_modules.fitting import fit
from tests.processes import on_ranks

SIZES = {"fsdp": (2, 1), "tp": (1, 2)}


def fit_under_each_strategy(path):
    def on(name, **options):
        strategy = ModelParallelStrategy(*SIZES[name]) if name in SIZES else "auto"
        return fit(path, batch_size=2, accumulate_grad_batches=2, devices=2, strategy=strategy, **options)

    saving = {
        "callbacks": [ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1)],
        "enable_checkpointing": True,
    }
    curves = {"ddp": on("ddp", model="base", out="ddp"), "tp": on("tp", model=longctx.load("base"), out="tp")}
    curves["fsdp"] = on("fsdp", model="base", out="fsdp", **saving)
    return curves | {"resumed": on("fsdp", model="base", ckpt_path="step=2.ckpt")}


def test_ddp_fsdp_and_tensor_parallelism(corpus_file):
    saved(tiny_model("llama", vocab_size=264, tie_embeddings=True), "base")
    single, found = fit(corpus_file, model="base", out="single"), on_ranks(2, fit_under_each_strategy, corpus_file)
    for name, share in (("ddp", 1), ("fsdp", 0.5), ("tp", 0.5)):
        for key in ("tokens", "train_loss", "grad_norm", "val_loss"):
            assert found[name][key] == pytest.approx(single[key], rel=1e-4), (name, key)
        assert found[name]["local_parameters"] == pytest.approx(share * single["local_parameters"], rel=0.02)
        assert_close(longctx.load(name).state_dict(), longctx.load("single").state_dict())
    assert found["resumed"]["train_loss"] == pytest.approx(single["train_loss"][2:], rel=1e-4)
