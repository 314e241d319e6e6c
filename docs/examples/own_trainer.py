import sys

import lightning as L
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

import longctx
from longctx.lit_modules import TextDataModule, YocoModule

data = TextDataModule(sys.argv[1], "bytes", seq_len=64, batch_size=2)
module = YocoModule("yoco_tiny", lr=3e-3, warmup_steps=5)
callbacks = [ModelCheckpoint(monitor="val_loss"), EarlyStopping("val_loss")]
L.Trainer(max_steps=20, accumulate_grad_batches=2, gradient_clip_val=1.0, callbacks=callbacks).fit(module, data)
longctx.save(module.model, "trained", data.tokenizer)
