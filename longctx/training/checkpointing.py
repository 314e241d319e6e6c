"""A run's checkpoints: a native checkpoint or an adapter, with the optimizer's state in a folder inside it."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch import Trainer
from torch import Tensor, nn

from longctx.checkpoints.native import write_native
from longctx.checkpoints.peft_folder import write_adapter
from longctx.checkpoints.runs import KEEP_FILE, REPORT_FILE, Run
from longctx.data.tokenizers import Tokenizer
from longctx.errors import CheckpointError
from longctx.files import new_folder, read_json_object, remove, write_json
from longctx.lit_modules import LanguageModelModule
from longctx.sharding import ranks
from longctx.training.callbacks import RunCallback

RESUME_FOLDER = "resume"
_SCALER_FILE = "loss_scale.json"


class Checkpoints(RunCallback):
    """Restores the optimizer, saves every `trainer.save_every` steps and at the last, and keeps the last few."""

    def __init__(self, run: Run, tokenizer: Tokenizer) -> None:
        self._run, self._tokenizer = run, tokenizer

    def begin(self, trainer: Trainer, module: LanguageModelModule) -> None:
        if module.step > module.stage.steps.start:
            with naming_damage(self._run, module.step):
                folder = self._run.checkpoint(module.step) / RESUME_FOLDER
                _load_optimizer(module.model, trainer.optimizers[0], folder)
                if module.scaler and (folder / _SCALER_FILE).is_file():
                    module.scaler.load_state_dict(read_json_object(folder / _SCALER_FILE))

    def after_step(self, trainer: Trainer, module: LanguageModelModule, metrics: Mapping[str, Any]) -> None:
        settings = module.experiment.trainer
        if module.step % settings.save_every and not trainer.should_stop:
            return
        checkpoint = module.checkpoint()
        with ExitStack() as stack, _single_process_is_intended():
            folder = ranks.on_first_rank(lambda: stack.enter_context(new_folder(self._run.checkpoint(module.step))))
            if trainer.is_global_zero:
                write = write_native if checkpoint.adapter is None else write_adapter
                write(replace(checkpoint, open_tokenizer=lambda: self._tokenizer), folder)
                if module.report:
                    write_json(folder / REPORT_FILE, module.report)
            elif checkpoint.adapter is None:  # each tensor is gathered as the first rank comes to write it
                for lazy in checkpoint.weights.values():
                    lazy.read()
            dcp.save(_state_by_name(module.model, trainer.optimizers[0]), checkpoint_id=folder / RESUME_FOLDER)
            if module.scaler and trainer.is_global_zero:
                write_json(folder / RESUME_FOLDER / _SCALER_FILE, module.scaler.state_dict())
        if trainer.is_global_zero:
            for step in self._run.steps()[: -settings.keep_last]:
                if not (self._run.checkpoint(step) / KEEP_FILE).exists():
                    remove(self._run.checkpoint(step))


@contextmanager
def naming_damage(run: Run, step: int) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, dcp.CheckpointException, OSError) as error:
        earlier = [other for other in run.steps() if other < step]
        fallback = f"step {earlier[-1]}" if earlier else "the start"
        cause = error if isinstance(error, CheckpointError) else f"Its {RESUME_FOLDER} folder cannot be read."
        raise CheckpointError(
            f"Cannot resume from {run.checkpoint(step)}. {cause}\nMove that folder away to go on from {fallback}."
        ) from error


def _state_by_name(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, dict[str, Tensor]]:
    """Keyed by parameter name, the state does not depend on how parameters are grouped or sharded."""
    return {name: optimizer.state[parameter] for name, parameter in model.named_parameters() if parameter.requires_grad}


def _load_optimizer(model: nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> None:
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.zeros((), device=parameter.device), **moments}
    with _single_process_is_intended():
        dcp.load(_state_by_name(model, optimizer), checkpoint_id=folder)


@contextmanager
def _single_process_is_intended() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        yield
