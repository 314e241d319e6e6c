import gc
import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import settings

from tests.helpers import prose
from tests.shortcuts import take_shortcuts

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_cache_and_shortcuts(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LONGCTX_CACHE", str(tmp_path_factory.mktemp("cache")))
        take_shortcuts(patch)
        yield


@pytest.fixture(autouse=True)
def _own_directory_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(autouse=os.environ.get("LONGCTX_CHECK_BOUNDS") == "1")
def _kernels_stay_in_bounds():
    from longctx.kernels.cpu import bounds

    yield
    assert bounds.take_violations() == 0


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("LONGCTX_TEST_DATA"):
        pytest.skip("LONGCTX_TEST_DATA does not name the folder of real texts and tokenizers")
    return Path(os.environ["LONGCTX_TEST_DATA"])


@pytest.fixture(scope="session")
def corpus_file(tmp_path_factory):
    """Forty documents of unequal length."""
    path = tmp_path_factory.mktemp("corpus") / "corpus.jsonl"
    path.write_text("".join(json.dumps({"text": prose(3 + 7 * i % 50, seed=i)}) + "\n" for i in range(40)))
    return path


@pytest.fixture(scope="session")
def quick(corpus_file):
    """Overrides for a run that takes a moment."""
    return [
        *(f"data.path={corpus_file}", "tokenizer=bytes", "data.seq_len=32", "data.global_batch_size=4"),
        *("model.dim=32", "model.n_layers=2", "optim.warmup_steps=2", "data.val_fraction=0.05"),
        *("trainer.max_steps=6", "trainer.log_every=1", "trainer.precision=fp32"),
    ]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        assert (self.status, self.out) == (2, ""), self.err
        return self.err


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run the command line in this process."""
    from longctx.cli import main

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["longctx", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return Outcome(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def logged(caplog):
    """Our log, which the command line keeps from the root logger."""
    import logging

    logger = logging.getLogger("longctx")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


@pytest.fixture(scope="module", autouse=True)
def _cheap_collections():
    """The libraries hold millions of objects, which every full collection would otherwise walk."""
    gc.collect()
    gc.freeze()
