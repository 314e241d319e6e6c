"""The settings, tokenizer and data that a run began with. It resumes only if they are unchanged."""

import logging
import zlib
from collections.abc import Iterator
from functools import reduce
from itertools import chain
from typing import Any, Self

from longctx import __version__
from longctx.checkpoints.runs import FORMAT_VERSION, Run
from longctx.checkpoints.weights import tensor_bytes
from longctx.config.overrides import flattened
from longctx.config.schema import Experiment
from longctx.config.settings import Settings
from longctx.data.corpus import Corpus
from longctx.data.source_files import Source
from longctx.data.token_cache import READER_VERSION
from longctx.errors import CheckpointError, ConfigError, DataError, abridge
from longctx.files import naming_file, read_versioned, write_json
from longctx.loading.sources import open_checkpoint
from longctx.models.registry import parse_model_config
from longctx.tasks import task_for
from longctx.tokenizers import Tokenizer

log = logging.getLogger(__name__)

# None of these alters the samples or the model. The data may move, as it is known by its content.
_MAY_CHANGE = (
    *("trainer", "strategy", "logger", "callbacks", "eval", "run_dir"),
    *("data.micro_batch_size", "data.path", "data.val_path", "data.root", "data.cache_dir"),
    *("model.activation_checkpointing", "model.backend", "model.autotune", "model.cuda_graph"),
)
_START_ANEW = "Restore it, or start a new run from these weights with `{}`."


class _Source(Settings):
    share: tuple[float, int | None]  # its weight, and the records drawn from it
    files: list[tuple[str, str]]  # each path with its digest

    @classmethod
    def of(cls, source: Source) -> Self:
        paths = (str(path.absolute()) for path in source.files)
        return cls(share=(source.weight, source.draw), files=list(zip(paths, source.digests, strict=True)))

    @property
    def content(self) -> object:
        return self.share, [digest for _, digest in self.files]


class RunManifest(Settings):
    settings: dict[str, Any]
    tokenizer: dict[str, Any]
    train: list[_Source]
    validation: list[_Source]
    train_tokens: int
    reader: int = 1  # the version of the code that counted them
    base: int | None = None  # a checksum of the weights under an adapter
    accelerator: str | None = None  # on which the run last trained

    @classmethod
    def of(cls, experiment: Experiment, corpus: Corpus) -> Self:
        return cls(
            settings=experiment.to_dict(),
            tokenizer=_tokenizer_identity(corpus.tokenizer),
            train=list(map(_Source.of, corpus.sources)),
            validation=list(map(_Source.of, corpus.validation_sources)),
            train_tokens=corpus.train_tokens,
            reader=READER_VERSION,
        )

    @classmethod
    def read(cls, run: Run) -> Self:
        with naming_file(run.manifest):
            manifest = cls.parse(read_versioned(run.manifest, FORMAT_VERSION).get("origin", {}))
            return manifest.replace(settings=_with_defaults(Experiment.parse(manifest.settings)))

    def write(self, run: Run) -> None:
        write_json(run.manifest, {"format_version": FORMAT_VERSION, "longctx": __version__, "origin": self.to_dict()})

    def check_settings(self, run: Run, experiment: Experiment) -> None:
        """Refuse changed settings, whether they come from overrides or from an edited config.yaml."""
        before, now = (_fixed(each) for each in (self.settings, _with_defaults(experiment)))
        if before["model.family"] != now["model.family"]:
            before, now = ({"model.family": each["model.family"]} for each in (before, now))
        if changes := list(_changes(before, now)):
            raise ConfigError(
                f"A resumed run keeps its model, data and optimizer, but {abridge(changes)}. Drop the override, or "
                f"restore {run.config}. To train on under other settings, add them to `{run.restart_command()}`."
            )

    def check_tokenizer(self, run: Run, tokenizer: Tokenizer) -> None:
        if changes := list(_changes(self.tokenizer, _tokenizer_identity(tokenizer))):
            raise DataError(
                f"The tokenizer in {run.tokenizer} has changed since the run began: {abridge(changes)}. "
                + _START_ANEW.format(run.restart_command())
            )

    def check_base(self, run: Run, experiment: Experiment) -> None:
        if self.base is not None and base_checksum(experiment) != self.base:
            raise CheckpointError(
                f"The weights of {experiment.checkpoint} have changed since {run.folder} began to train an adapter on "
                "them. Restore them, or start a new run."
            )

    def check_data(self, run: Run, experiment: Experiment, corpus: Corpus, *, of_stage: bool = False) -> None:
        """Refuse changed data. A stage may cut the same files into another number of tokens."""
        now = RunManifest.of(experiment, corpus)
        changes = [*_file_changes(self.train, now.train), *_file_changes(self.validation, now.validation)]
        recounted = not of_stage and self.train_tokens != now.train_tokens
        if recounted and not changes and self.reader != now.reader:
            log.warning(
                "%s began with %s tokens, and this longctx reads the same files as %s. It goes on with those.",
                *(run.folder, f"{self.train_tokens:,}", f"{now.train_tokens:,}"),
            )
        elif changes or recounted:
            raise DataError(
                f"The data has changed since {run.folder} began: {abridge(changes) or 'its files give other samples'} "
                f"({self.train_tokens:,} tokens then, {now.train_tokens:,} now). "
                + _START_ANEW.format(run.restart_command())
            )


def base_checksum(experiment: Experiment) -> int | None:
    """Return the checksum of an adapter's base, which its checkpoints do not hold, or None without an adapter."""
    if task_for(experiment).adapter is None or experiment.checkpoint is None:
        return None
    base = open_checkpoint(experiment.checkpoint)
    tensors = [base.weights[name] for name in sorted(base.weights)]
    if base.adapter is not None:  # not merged, since that rounds differently on each machine
        tensors += [lazy for _, each in sorted(base.adapter.factors.items()) for lazy in (each.a, each.b)]
    return reduce(lambda crc, lazy: zlib.crc32(tensor_bytes(lazy.read()), crc), tensors, 0)


def _with_defaults(experiment: Experiment) -> dict[str, Any]:
    """The settings, with today's defaults for those that did not exist when the run began."""
    return experiment.to_dict() | {"model": parse_model_config(experiment.model).to_dict()}


def _fixed(settings: dict[str, Any]) -> dict[str, Any]:
    return {each.key: each.value for each in flattened(settings) if {each.key, each.section}.isdisjoint(_MAY_CHANGE)}


def _tokenizer_identity(tokenizer: Tokenizer) -> dict[str, Any]:
    return {"kind": tokenizer.kind, "vocab_size": tokenizer.vocab_size, "checksum": tokenizer.fingerprint[:16]}


def _changes(before: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    for key in before.keys() | now.keys():
        if before.get(key) != now.get(key):
            yield f"{key} was {before.get(key)} and is {now.get(key)}"


def _file_changes(before: list[_Source], now: list[_Source]) -> list[str]:
    if [source.content for source in before] == [source.content for source in now]:
        return []
    old, new = (dict(chain.from_iterable(source.files for source in side)) for side in (before, now))
    had, has = set(old.values()), set(new.values())
    changes = [f"{path} {'was edited' if path in old else 'is new'}" for path in new if new[path] not in had]
    changes += [f"{path} is gone" for path in old if path not in new and old[path] not in has]
    return changes or ["the order, the number or the weights of its files differ"]
