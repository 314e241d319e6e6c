"""The sizes of an experiment's model."""

from longctx.config.overrides import merged
from longctx.config.schema import Experiment
from longctx.data.corpus import DEFAULT_PIECES, tokenizer_for
from longctx.loading.sources import peek_config
from longctx.models.config import ModelConfig
from longctx.models.llama.beacon_config import with_beacons
from longctx.models.registry import parse_model_config
from longctx.models.sparse.config import is_routable, sparse_of, with_routers


def planned_config(experiment: Experiment) -> ModelConfig:
    """The experiment's model with its sizes settled, if possible without opening the tokenizer."""
    stored = {} if experiment.checkpoint is None else peek_config(experiment.checkpoint).to_dict()
    if experiment.task.name == "routers" and (stored.get("sparse") or {}).get("trained"):
        stored["sparse"] = None
    config = parse_model_config(merged(stored, experiment.model)).with_defaults(
        max_position_embeddings=experiment.longest_seq_len
    )
    if sparse_of(config) and experiment.task.tunes:
        config = config.replace(sparse=None)
    elif sparse_of(config) or (experiment.task.name == "routers" and is_routable(config)):
        config = with_routers(config)
    if experiment.task.name == "beacon" and stored:
        config = with_beacons(config)
    size = config.vocab_size or experiment.tokenizer.vocab_size
    if size is None:
        trained_here = experiment.tokenizer.path is None
        size = DEFAULT_PIECES if trained_here else tokenizer_for(experiment.tokenizer, experiment.data).vocab_size
    return config.with_defaults(vocab_size=size)
