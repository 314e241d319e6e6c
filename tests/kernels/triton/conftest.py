from dataclasses import replace
from functools import cache

import pytest


@pytest.fixture
def interpreting(monkeypatch):
    """At every call of a helper the interpreter patches all of Triton's language again, which is half of its time."""
    import triton
    from triton.runtime import interpreter

    assert triton.knobs.runtime.interpret, "set TRITON_INTERPRET=1"
    patched = cache(interpreter._patch_lang)

    def call(helper, *args, **kwargs):
        patched(helper.fn)
        return helper.rewrite()(*args, **kwargs)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)
    # It also repeats each 32-bit operation in 64 bits, for an assertion that only a debugging run makes.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))


@pytest.fixture
def launches(monkeypatch):
    """The name and the choice of configuration of every kernel that runs."""
    from longctx.kernels.triton.launch import Kernel

    seen, run = [], Kernel.launch

    def watched(kernel, choice, *args, **kwargs):
        seen.append((kernel.function.__name__, choice))
        run(kernel, choice, *args, **kwargs)

    monkeypatch.setattr(Kernel, "launch", watched)
    return seen
