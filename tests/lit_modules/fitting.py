"""A few steps in a stock Trainer, on samples of unequal lengths."""

from collections import defaultdict

import lightning as L
from torch.distributed.tensor import DTensor

import longctx
from longctx.lit_modules import LanguageModelModule, TextDataModule


class Curves(L.Callback):
    def __init__(self):
        self.values = defaultdict(list)

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if (index + 1) % trainer.accumulate_grad_batches == 0:
            for name in ("train_loss", "grad_norm", "tokens"):
                self.values[name].append(trainer.callback_metrics[name].item())

    def on_validation_end(self, trainer, module):
        self.values["val_loss"].append(trainer.callback_metrics["val_loss"].item())


def trainer(**options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return L.Trainer(**{"accelerator": "cpu", "max_steps": 4, "num_sanity_val_steps": 0, **quiet} | options)


def text_data(path, batch_size=4):
    return TextDataModule(path, "bytes", 32, batch_size, packing=False, val_fraction=0.05)


def fit(path, batch_size=4, model="llama_tiny", callbacks=(), ckpt_path=None, out=None, **options):
    overrides = ["model.dim=32", "model.n_layers=2"] * (model in ("llama_tiny", "gpt2_tiny"))
    module, curves = LanguageModelModule(model, overrides, lr=3e-3, warmup_steps=2, eps=1e-5), Curves()
    trainer(callbacks=[curves, *callbacks], **options).fit(module, text_data(path, batch_size), ckpt_path=ckpt_path)
    if out:
        longctx.save(module.model, out)
    local = (each.to_local() if isinstance(each, DTensor) else each for each in module.parameters())
    return {**curves.values, "local_parameters": sum(each.numel() for each in local)}
