import sys

import pytest

from longctx import kernels
from longctx.kernels import backend
from tests.kernels import flash_double


@pytest.fixture
def undecided():
    """As in a new process, no backend has been chosen or announced."""
    remembered = backend._decide, backend._unsupported_machine, backend._log_once, backend._is_ampere_or_newer
    for function in remembered:
        function.cache_clear()
    yield
    for function in remembered:
        function.cache_clear()


@pytest.fixture
def ampere(monkeypatch, undecided):
    """Every device passes for a GPU that is new enough."""
    monkeypatch.setattr(backend, "_is_ampere_or_newer", lambda _: True)


@pytest.fixture
def flash_calls(monkeypatch, ampere):
    """Put the double in flash-attn's place, and give the list of the calls that it gets."""
    monkeypatch.setitem(sys.modules, "flash_attn", flash_double)
    flash_double.calls.clear()
    yield flash_double.calls
    sys.modules.pop("longctx.kernels.flash", None)
    vars(kernels).pop("flash", None)


@pytest.fixture
def pytorch_flash_calls(ampere):
    """Put the double in the place of PyTorch's flash kernel, and give the list of the calls that it gets."""
    library = flash_double.stand_in_for_pytorchs_copy()
    flash_double.calls.clear()
    yield flash_double.calls
    library._destroy()
