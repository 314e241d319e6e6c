"""The model that a command works on."""

import logging
from collections.abc import Sequence

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.runs import RUNS, newest_run
from longctx.config.compose import compose
from longctx.config.overrides import parse_overrides
from longctx.errors import CheckpointError
from longctx.loading.fast import fast_overrides
from longctx.loading.sources import open_with
from longctx.tasks import task_for

log = logging.getLogger(__name__)


def chooses_model(overrides: Sequence[str]) -> bool:
    return any(override.key in ("model", "experiment", "checkpoint") for override in parse_overrides(overrides))


def select(
    checkpoint: str | None, overrides: Sequence[str], *, fast: bool = False, device: str = "auto", world_size: int = 1
) -> Checkpoint:
    """The model that a command works on: --checkpoint, or an untrained preset, or else the newest run.

    `fast` adds the settings of `--fast`, which depend on where the model will run.
    """
    chosen = _open(checkpoint, overrides)
    return chosen.with_overrides(fast_overrides(chosen, overrides, device, world_size)) if fast else chosen


def _open(checkpoint: str | None, overrides: Sequence[str]) -> Checkpoint:
    if checkpoint is None and chooses_model(overrides):
        chosen = task_for(compose(parse_overrides(overrides))).starting_point()
        log.info("Using %s", chosen.name)
        return chosen
    if checkpoint is None:
        if (run := newest_run()) is None:
            raise CheckpointError(
                f"No model was named, and {RUNS}/ has no run with a checkpoint. Pass --checkpoint with a folder or a "
                "Hugging Face id, or train a model with `longctx train`."
            )
        checkpoint = str(run.folder)
        log.info("Using the newest run, %s", checkpoint)
    return open_with(checkpoint, overrides)
