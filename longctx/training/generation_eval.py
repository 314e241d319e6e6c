"""Asking the model in training the held-out questions."""

import logging

from lightning.pytorch import Trainer

from longctx.checkpoints.runs import Run
from longctx.config.schema import Experiment
from longctx.evaluation.qa import QADataset, result_name
from longctx.inference import NativeEngine
from longctx.lit_modules import LanguageModelModule
from longctx.sharding import ranks
from longctx.training.callbacks import RunCallback, Schedule

log = logging.getLogger(__name__)


class GenerationEvalCallback(RunCallback):
    """Runs whenever the validation loss does. The replies are kept, and their scores recorded."""

    def __init__(self, run: Run, experiment: Experiment, qa: QADataset, schedule: Schedule, *, at_start: bool) -> None:
        super().__init__(run, experiment)
        self._qa, self._schedule, self._at_start = qa, schedule, at_start

    def begin(self, trainer: Trainer, module: LanguageModelModule) -> None:
        if self._at_start:
            self._evaluate(trainer, module)

    def after_step(self, trainer: Trainer, module: LanguageModelModule) -> None:
        is_due = module.step % self.experiment.trainer.val_every == 0 or trainer.should_stop
        if is_due and not self._schedule.received:
            self._evaluate(trainer, module)

    def _evaluate(self, trainer: Trainer, module: LanguageModelModule) -> None:
        experiment, mesh, model = self.experiment, self.experiment.mesh, module.model
        batch_size = 1 if model.config.depends_on_call_length else experiment.eval_batch_size
        was_training = model.training
        with trainer.precision_plugin.forward_context():
            # Ranks that share one model have to call it in step, so all of them answer every question.
            dp_size = mesh.ranks if mesh.replicated else 1
            replies = self._qa.replies(NativeEngine(model.eval()), batch_size, dp_size)
        model.train(was_training)
        path = self.run.results(module.step) / result_name(experiment.data.val_path or [])
        ranks.on_rank_zero(lambda: self._qa.save(replies, path))
        self._qa.count_unanswered(replies, "eval.max_new_tokens")
        scores = ranks.on_rank_zero(lambda: self._qa.scores(replies))
        self.record_evaluation(trainer, module.step, scores)
        log.info("step %d  %s", module.step, "  ".join(f"{name} {score:.3f}" for name, score in scores.items()))
