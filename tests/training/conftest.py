import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def _cheap_collections():
    """A run collects garbage between its stages, which would walk every library that earlier tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    """Only a power cut could tell the difference."""
    monkeypatch.setattr("os.fsync", lambda _: None)
