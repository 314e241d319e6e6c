"""A run's checkpoints: a native checkpoint or an adapter, with the optimizer's state in a folder inside it."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.checksums import write_checksums
from longctx.checkpoints.native import write_native
from longctx.checkpoints.optimizer_state import OptimizerState, read_optimizer_state, write_optimizer_state
from longctx.checkpoints.peft_folder import write_adapter
from longctx.checkpoints.runs import KEEP_FILE, REPORT_FILE, RESUME_FOLDER, Run
from longctx.checkpoints.weights import LazyTensor, Weights
from longctx.errors import LongctxError
from longctx.files import new_folder, read_json_object, remove, write_json
from longctx.lit_modules import LanguageModelModule
from longctx.lit_modules.muon import adamw_state
from longctx.loading.snapshot import gathered
from longctx.models.base import LanguageModel
from longctx.models.lora import factor_names
from longctx.sharding import ranks
from longctx.sharding.collectives import full_tensor, to_local
from longctx.tasks import Stage
from longctx.training.callbacks import RunCallback, check_finite

_SCALER_FILE = "loss_scale.json"


class Checkpoints(RunCallback):
    """Restores the optimizer, saves every `trainer.save_every` steps and at the last, and keeps the last few.

    An old checkpoint goes only once the newest has given a finite loss, in the next step or in a validation.
    """

    def __init__(self, run: Run, stage: Stage, start: Checkpoint) -> None:
        super().__init__(run, stage.experiment)
        self._stage, self._start, self._needs_pruning, self._saved_step = stage, start, True, 0

    def begin(self, trainer: Trainer, module: LanguageModelModule) -> None:
        if module.step > self._stage.steps.start:
            folder = self.run.checkpoint(module.step) / RESUME_FOLDER
            _load_optimizer(module.model, trainer.optimizers[0], folder)
            if module.scaler and (folder / _SCALER_FILE).is_file():
                module.scaler.load_state_dict(read_json_object(folder / _SCALER_FILE))

    def after_step(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self._prune()
        if module.step % self.experiment.trainer.save_every == 0 or trainer.should_stop:
            self._save(module, trainer.optimizers[0])

    def after_validation(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self._prune()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = cast(LanguageModelModule, pl_module)
        if module.step > self._saved_step:  # one of the user's callbacks has stopped the run
            self._save(module, trainer.optimizers[0])

    def _save(self, module: LanguageModelModule, optimizer: torch.optim.Optimizer) -> None:
        module.update_config()
        checkpoint, self._saved_step = _trained(self._start, module.model, module.step), module.step
        state = _state_by_name(module.model, optimizer)

        def finish() -> None:
            if module.report:
                write_json(folder / REPORT_FILE, module.report)
            if module.scaler:
                write_json(folder / RESUME_FOLDER / _SCALER_FILE, module.scaler.state_dict())
            write_checksums(folder)
            stack.close()

        with ExitStack() as stack:
            folder = ranks.on_rank_zero(lambda: stack.enter_context(new_folder(self.run.checkpoint(module.step))))
            ranks.on_every_rank(lambda: _write_model(checkpoint, folder))
            ranks.on_every_rank(lambda: write_optimizer_state(state, folder / RESUME_FOLDER))
            ranks.on_rank_zero(finish)
        self._needs_pruning = True

    def _prune(self) -> None:
        def prune() -> None:
            for step in self.run.steps()[: -self.experiment.trainer.keep_last]:
                if not (self.run.checkpoint(step) / KEEP_FILE).exists():
                    remove(self.run.checkpoint(step))

        if self._needs_pruning:
            ranks.on_rank_zero(prune)
        self._needs_pruning = False


def _trained(start: Checkpoint, model: LanguageModel, step: int) -> Checkpoint:
    """`start` with the weights as they stand. Every rank must call this, and read the weights in order."""
    learning = {name: parameter.detach() for name, parameter in model.named_parameters() if parameter.requires_grad}
    # Zero times a finite weight is zero, and times any other NaN.
    zero = torch.stack([(0 * to_local(x)).sum() for x in learning.values()]).sum()
    check_finite("a weight", ranks.all_reduce(zero).item(), step)
    if start.adapter is None:
        weights = {
            name: LazyTensor(tuple(parameter.shape), parameter.dtype, partial(full_tensor, parameter.detach()))
            for name, parameter in model.named_parameters()
        }
        return replace(start, config=model.config, weights=weights)
    trained, factors = {name: gathered(x) for name, x in learning.items()}, {}  # an adapter is small
    for module, each in start.adapter.factors.items():
        a, b = map(trained.pop, factor_names(module))
        factors[module] = each._replace(a=a, b=b)
    adapter = replace(start.adapter, factors=factors)
    return replace(start, config=model.config, weights=start.weights | trained, adapter=adapter)


def _write_model(checkpoint: Checkpoint, folder: Path) -> None:
    """Gather each tensor as rank 0 writes it. After a failed write it gathers the rest, or the others would hang."""
    if checkpoint.adapter is not None:  # gathered already
        if ranks.rank() == 0:
            write_adapter(checkpoint, folder)
        return
    pending, failure = dict(checkpoint.weights), None
    weights = {name: lazy._replace(read=partial(_read_once, pending, name)) for name, lazy in pending.items()}
    try:
        if ranks.rank() == 0:
            write_native(replace(checkpoint, weights=weights), folder)
    except (OSError, LongctxError) as error:
        failure = error
    for lazy in pending.values():
        lazy.read()
    if failure is not None:
        raise failure


def _read_once(pending: Weights, name: str) -> Tensor:
    return pending.pop(name).read()


def _state_by_name(model: nn.Module, optimizer: torch.optim.Optimizer) -> OptimizerState:
    """Keyed by parameter name, the state does not depend on how parameters are grouped or sharded."""
    return {name: optimizer.state[parameter] for name, parameter in model.named_parameters() if parameter.requires_grad}


def _load_optimizer(model: nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> None:
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        if not optimizer.state[parameter]:  # PyTorch's AdamW makes its state in its first step
            optimizer.state[parameter] = adamw_state(parameter)
    read_optimizer_state(_state_by_name(model, optimizer), folder)
