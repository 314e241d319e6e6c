"""The model that a command works on."""

import logging
from collections.abc import Sequence

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.runs import RUNS, newest_run
from longctx.checkpoints.untrained import untrained
from longctx.config.compose import compose
from longctx.config.overrides import parse_overrides
from longctx.config.schema import Experiment
from longctx.data.corpus import tokenizer_for
from longctx.errors import CheckpointError
from longctx.loading.sources import open_with
from longctx.models.llama.beacon_config import with_beacons
from longctx.models.registry import parse_model_config
from longctx.models.sparse.config import without_routers
from longctx.models.vocabulary import fit_to_tokenizer
from longctx.tokenizers import Tokenizer

log = logging.getLogger(__name__)


def starting_point(experiment: Experiment, tokenizer: Tokenizer | None = None) -> Checkpoint:
    """The model that an experiment starts from: its `checkpoint`, or its preset with seeded random weights."""
    if experiment.checkpoint is not None:
        overrides = [] if experiment.tokenizer.path is None else [f"tokenizer.path={experiment.tokenizer.path}"]
        start = open_with(experiment.checkpoint, overrides)
        if start.adapter is not None and start.config.load_in_4_bit:
            log.warning(
                "This starts from the adapter and its rounded base. For the exact base, "
                "first convert %s with model.load_in_4_bit=false.",
                start.name,
            )
        start = start.merged()
        if experiment.task.name == "routers" and start.config.decodes_sparsely:
            log.warning("The routers of %s, and their settings, give way to new ones.", start.name)
            start = start.with_settings({"sparse": None})
        start = start.with_settings(experiment.model)
        return start.with_config(with_beacons(start.config)) if experiment.task.name == "beacon" else start
    config = parse_model_config(experiment.model).with_defaults(max_position_embeddings=experiment.longest_seq_len)
    tokenizer = tokenizer or tokenizer_for(experiment.tokenizer, experiment.data)
    return untrained(fit_to_tokenizer(without_routers(config), tokenizer), experiment.seed, tokenizer)


def select(checkpoint: str | None, overrides: Sequence[str]) -> Checkpoint:
    """The model that a command works on: --checkpoint, or an untrained preset, or else the newest run."""
    parsed = parse_overrides(overrides)
    if checkpoint is None and any(override.key in ("model", "experiment", "checkpoint") for override in parsed):
        chosen = starting_point(compose(parsed))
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
