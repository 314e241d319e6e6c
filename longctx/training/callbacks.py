"""When a run validates, reports and stops."""

import logging
import math
import signal
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer

from longctx.checkpoints.runs import Run
from longctx.config.schema import Experiment
from longctx.display.console import stderr
from longctx.display.progress import new_progress
from longctx.errors import TrainingError
from longctx.evaluation.metrics_log import append_metrics
from longctx.files import append_line
from longctx.lit_modules import LanguageModelModule
from longctx.sharding import ranks

log = logging.getLogger(__name__)


class RunCallback(Callback):
    """Lightning's hooks, narrowed to our module and to whole optimizer steps."""

    def __init__(self, run: Run, experiment: Experiment) -> None:
        self.run, self.experiment = run, experiment

    def begin(self, trainer: Trainer, module: LanguageModelModule) -> None: ...

    def after_step(self, trainer: Trainer, module: LanguageModelModule) -> None: ...

    def after_validation(self, trainer: Trainer, module: LanguageModelModule) -> None: ...

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.begin(trainer, cast(LanguageModelModule, pl_module))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0:
            self.after_step(trainer, cast(LanguageModelModule, pl_module))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.after_validation(trainer, cast(LanguageModelModule, pl_module))

    def record(self, trainer: Trainer, step: int, values: dict[str, Any]) -> None:
        """Every rank calls this, so that all of them stop if the disk is full."""

        def write() -> None:
            append_line(self.run.metrics, {"step": step, **values})
            for logger in trainer.loggers:
                logger.log_metrics(values, step)

        ranks.on_rank_zero(write)

    def record_evaluation(self, trainer: Trainer, step: int, metrics: Mapping[str, float]) -> None:
        self.record(trainer, step, {f"val_{name}": value for name, value in metrics.items()})
        if (path := self.experiment.eval.log_path) is not None:
            ranks.on_rank_zero(lambda: append_metrics(Path(path), self.experiment.to_dict(), step, metrics))


class StopOnDivergence(RunCallback):
    """Comes before the other callbacks, so that nothing of a step that has diverged is recorded or saved."""

    def after_step(self, trainer: Trainer, module: LanguageModelModule) -> None:
        for name, value in module.step_metrics.items():
            check_finite(name, value, module.step)

    def after_validation(self, trainer: Trainer, module: LanguageModelModule) -> None:
        check_finite("val_loss", module.val_metrics["loss"], module.step)


def check_finite(name: str, value: float, step: int) -> None:
    """`value` is the same on all ranks."""
    if not math.isfinite(value):
        advice = (
            "With a lower optim.lr or more optim.warmup_steps, start again, or from one that still gave a finite loss: "
            "--config RUN/config.yaml checkpoint=RUN/checkpoints/step-N run_dir=null."
        )
        ranks.stop_all(TrainingError(f"{name} is {value} at step {step}. The earlier checkpoints are kept. {advice}"))


class Schedule(RunCallback):
    """Decides after each step whether to validate and whether to stop. The other callbacks read `should_stop`.

    SIGTERM and Ctrl-C only ask for a stop, so that the step ends and is saved. A second Ctrl-C stops at once.
    """

    def __init__(self, run: Run, experiment: Experiment, last_step: int, deadline: float) -> None:
        super().__init__(run, experiment)
        self._last_step, self._deadline = last_step, deadline
        self._handlers: dict[signal.Signals, Any] = {}
        self._asked = 0
        self.received: int | None = None

    def begin(self, trainer: Trainer, module: LanguageModelModule) -> None:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._ask) for number in (signal.SIGINT, signal.SIGTERM)}

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        trainer.val_check_batch = sys.maxsize  # never inside a step

    def after_step(self, trainer: Trainer, module: LanguageModelModule) -> None:
        # All ranks must decide alike, whichever of them got the signal or has the fastest clock.
        views = ranks.all_gather_object((self._asked, time.monotonic() > self._deadline))
        self.received, late = max(asked for asked, _ in views) or None, any(late for _, late in views)
        trainer.should_stop |= module.step >= self._last_step or late or bool(self.received)
        # Lightning counts from this process's first step, and the run from its own. It also validates on stopping.
        trainer.val_check_batch = sys.maxsize if module.step % self.experiment.trainer.val_every else 1
        if self.received:
            trainer.limit_val_batches = 0

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)

    def _ask(self, number: int, frame: object) -> None:
        if self._asked and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._asked = number


class Report(RunCallback):
    """Writes metrics.jsonl, feeds Lightning's loggers and shows progress: a bar on a terminal, lines elsewhere."""

    def __init__(self, run: Run, experiment: Experiment) -> None:
        super().__init__(run, experiment)
        self._progress = new_progress("{task.completed:,.0f}/{task.total:,.0f}  {task.fields[status]}")
        self._tokens, self._seconds, self._step_began = 0.0, 0.0, 0.0

    def begin(self, trainer: Trainer, module: LanguageModelModule) -> None:
        total = self.experiment.trainer.max_steps
        self._task = self._progress.add_task("Training", total=total, completed=module.step, status="")
        self._progress.start()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if batch_idx % trainer.accumulate_grad_batches == 0:
            self._step_began = time.perf_counter()

    def after_step(self, trainer: Trainer, module: LanguageModelModule) -> None:
        metrics = module.step_metrics
        settings, seconds = self.experiment.trainer, time.perf_counter() - self._step_began
        self._tokens, self._seconds = self._tokens + metrics["tokens"], self._seconds + seconds
        speed = self._tokens / self._seconds
        status = f"loss {metrics['train_loss']:.3f}  lr {metrics['lr']:.2e}  {speed:,.0f} tokens/s"
        self._progress.update(self._task, completed=module.step, status=status)
        if module.step % settings.log_every == 0 or module.step == 1 or trainer.should_stop:
            self.record(trainer, module.step, {**metrics, "tokens_per_second": round(speed, 1)})
            if not stderr.is_terminal:
                left = (settings.max_steps - module.step) * metrics["tokens"] / max(speed, 1e-9)
                log.info("step %d/%d  %s  %d:%02d left", module.step, settings.max_steps, status, *divmod(left, 60))
            self._tokens, self._seconds = 0, 0.0

    def after_validation(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self.record_evaluation(trainer, module.step, module.val_metrics)
        log.info("step %d  validation loss %.3f", module.step, module.val_metrics["loss"])

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)
