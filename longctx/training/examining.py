"""Asking the model in training the held-out questions."""

import logging
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from longctx.checkpoints.runs import Run
from longctx.engines import NativeEngine
from longctx.evaluation.exam import Exam, result_name
from longctx.lit_modules import LanguageModelModule
from longctx.sharding import ranks
from longctx.training.callbacks import RunCallback, Schedule, record_evaluation

log = logging.getLogger(__name__)


class Examiner(RunCallback):
    """Runs whenever the validation loss does. The replies are kept, and their scores recorded."""

    def __init__(self, run: Run, exam: Exam, schedule: Schedule) -> None:
        self._run, self._exam, self._schedule = run, exam, schedule

    def after_step(self, trainer: Trainer, module: LanguageModelModule, metrics: Mapping[str, Any]) -> None:
        experiment, mesh, model = module.experiment, module.mesh, module.model
        if self._schedule.received or (module.step % experiment.trainer.val_every and not trainer.should_stop):
            return
        batch_size = 1 if model.config.depends_on_call_length else experiment.eval_batch_size
        was_training = model.training
        with trainer.precision_plugin.forward_context():
            # Ranks that share one model have to call it in step, so all of them answer every question.
            copies = mesh.ranks if mesh.replicated else 1
            predictions = self._exam.predictions(NativeEngine(model.eval()), batch_size, copies)
        model.train(was_training)
        path = self._run.results(module.step) / result_name(experiment.data.val_path or [])
        ranks.on_first_rank(lambda: self._exam.save(predictions, path))
        scores = ranks.on_first_rank(lambda: self._exam.scores(predictions))
        record_evaluation(self._run, trainer, module, scores)
        log.info("step %d  %s", module.step, "  ".join(f"{name} {score:.3f}" for name, score in scores.items()))
