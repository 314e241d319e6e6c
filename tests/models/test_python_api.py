"""The cache and the fast paths give what calling the modules would, or refuse."""

import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import longctx
from longctx import lit_modules
from longctx.cache import Cache
from longctx.errors import ConfigError
from longctx.inference import TextGenerator
from longctx.models.base import LanguageModel
from longctx.system.numba_cache import ensure_cache_folder
from longctx.tokenizers import Tokenizer
from tests.helpers import assert_close, random_ids, saved, shaken, tiny_model
from tests.sparse_cases import imported

CALLS = {
    "forward": lambda model, ids, cache: model(ids, cache=cache),
    "prefill": lambda model, ids, cache: model.prefill(ids, cache=cache),
    "generate": lambda model, ids, cache: model.generate(ids, max_new_tokens=4, cache=cache),
}


def interrupt(module, call=1):
    """Raise from that call of the module, and from no other."""
    calls = iter(range(1, 99))

    def hook(*_):
        if next(calls) == call:
            raise KeyboardInterrupt

    module.register_forward_hook(hook)


@pytest.mark.parametrize("variant", ["llama", "yoco", "gpt2", "beacon", "windowed_heads"])
@pytest.mark.parametrize(
    ("name", "place", "call"),
    [
        *((name, place, 1) for name in CALLS for place in ("second layer", "head")),
        ("prefill", "embedding", 2),  # between two chunks, where all layers agree
        ("generate", "head", 3),
    ],
)
def test_an_interrupted_call_leaves_a_cache_that_is_refused(variant, name, place, call):
    model, ids = tiny_model(variant), random_ids(1, 20)
    model.prefill_chunk_size, cache = 8, model.new_cache()
    interrupt(model.layers_in_order()[1] if place == "second layer" else getattr(model, place), call)
    with pytest.raises(KeyboardInterrupt):
        CALLS[name](model, ids, cache)
    for again in (*CALLS.values(), lambda *_: longctx.save_cache(model, cache, "file")):
        with pytest.raises(ConfigError, match="was interrupted"):
            again(model, ids, cache)


@pytest.mark.parametrize("name", CALLS)
def test_a_refused_call_leaves_the_cache_as_it_was(name):
    model, ids = tiny_model("llama"), random_ids(1, 9)
    model.prefill(ids[:, :5], cache=(cache := model.new_cache(12)))
    for wrong in (ids + 1000, random_ids(2, 1), ids):
        with pytest.raises(ConfigError, match=r"vocabulary|rows|capacity"):
            CALLS[name](model, wrong, cache)
    assert_close(model(ids[:, 5:], cache=cache), model(ids)[:, 5:])


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("setting", [{"n_layers": 4}, {"n_layers": 8}, {"rope_theta": 50}, {"sliding_window": 4}])
def test_the_cache_of_another_model_is_refused(name, setting):
    model, ids = tiny_model("llama", n_layers=6), random_ids(1, 9)
    model.prefill(ids[:, :5], cache=(cache := model.new_cache()))
    with pytest.raises(ConfigError, match=f"another model's: the two differ in {next(iter(setting))}"):
        CALLS[name](tiny_model("llama", **{"n_layers": 6} | setting), ids, cache)
    twin = tiny_model("llama", n_layers=6, eos_token_ids=[3], backend="reference")
    assert_close(twin(ids[:, 5:], cache=cache), model(ids)[:, 5:])


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("name", ["nf4", "int4", "int8", "none"])
@torch.no_grad()
def test_a_state_dict_brings_all_of_a_quantized_model(name, assign):
    first, ids = tiny_model("llama"), random_ids(1, 6)
    folders = saved(first, "first"), saved(shaken(shaken(first)), "second")
    model, other = (longctx.load(folder, [f"model.quantization={name}"]) for folder in folders)
    before = model.generate(ids)
    model.load_state_dict(other.state_dict(), assign=assign)
    assert model(ids).equal(other(ids))
    assert model.generate(ids).tolist() == other.generate(ids).tolist() != before.tolist()
    with pytest.raises(RuntimeError, match="loading state_dict"):
        model.load_state_dict(tiny_model("llama", quantization="int8" if name == "int4" else "int4").state_dict())


@pytest.mark.parametrize("variant", ["llama", "yoco", "beacon"])
def test_the_next_turn_begins_with_the_last_token_and_loses_nothing(variant):
    model, first, second = tiny_model(variant), random_ids(2, 9), random_ids(2, 4)
    stop, cache = int(model.generate(first)[0, 2]), model.new_cache()
    replies = model.generate(first, max_new_tokens=8, stop_ids=[stop], cache=cache)
    said = [row[: row.index(stop) + 1] if stop in row else row for row in replies.tolist()]
    assert len(said[0]) < len(said[1])
    logits = model.prefill(torch.cat([replies[:, -1:], second], 1), cache=cache)
    for row, reply in enumerate(said):
        assert_close(logits[row], model(torch.cat([first[row], torch.tensor(reply), second[row]])[None])[0, -1])


@pytest.mark.parametrize("settings", [{}, {"quantization": "int8"}])
def test_the_losses_follow_a_hook_on_the_head(settings):
    model, ids = tiny_model("llama", **settings), random_ids(2, 9)
    model.head.register_forward_hook(lambda *call: 2 * call[-1].tanh())
    targets = ids.masked_fill(ids < 20, -100)
    expected = F.cross_entropy(model(ids).transpose(1, 2), targets, reduction="none")
    assert_close(model.token_losses(ids, targets), expected)
    weights = list(model.parameters())
    assert_close(*(torch.autograd.grad(loss, weights) for loss in (model.loss(ids, targets)[0], expected.sum())))


@pytest.mark.parametrize("name", ["fc1", "fc2"])
def test_sparse_decoding_follows_a_hook(cli, name):
    folder, ids = imported(cli, "both"), random_ids(1, 6)

    def next_logits(model):
        model.prefill(ids[:, :5], cache=(cache := model.new_cache()))
        return model(ids[:, 5:], cache=cache)

    hooked, scaled = longctx.load(folder), longctx.load(folder)
    hooked.layers_in_order()[-1].get_submodule(name).register_forward_hook(lambda *call: 3 * call[-1])
    for parameter in scaled.layers_in_order()[-1].get_submodule(name).parameters():
        parameter.data *= 3
    assert_close(next_logits(hooked), next_logits(scaled))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("settings", [{}, {"cache_dtype": "int8"}])
def test_a_loaders_worker_may_decode_after_its_parent_has(settings):
    model, ids = tiny_model("llama", **settings), random_ids(1, 20)
    expected = model.generate(ids)
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 120}
    (tokens,) = DataLoader([ids], None, collate_fn=model.generate, **options)
    assert tokens.equal(expected)
    assert model.generate(ids).equal(expected)


def test_kernels_compile_where_nothing_can_be_written(monkeypatch, logged):
    """A file in a folder's place stops even root."""
    import numba

    Path("__pycache__").touch()
    Path("loop.py").write_text("def one():\n    return 1\n")
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("__pycache__").absolute()))
    monkeypatch.setenv("HOME", str(Path("__pycache__").absolute()))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    exec(compile(Path("loop.py").read_text(), Path("loop.py").absolute(), "exec"), module := {"__name__": __name__})
    with pytest.raises(RuntimeError, match="no locator"):
        numba.njit(cache=True)(module["one"])
    ensure_cache_folder(Path.cwd())
    assert numba.njit(cache=True)(module["one"])() == 1
    assert "NUMBA_CACHE_DIR" in logged.text


@pytest.mark.slow
def test_a_copy_of_the_package_decodes_where_nothing_can_be_written():
    shutil.copytree(Path(longctx.__file__).parent, "longctx", ignore=shutil.ignore_patterns("__pycache__"))
    (blocked := Path("longctx/kernels/cpu/__pycache__").absolute()).touch()
    model = tiny_model("llama")
    code = f"import longctx, torch; print(longctx.load('{saved(model, 'm')}').generate(torch.arange(5)[None]).tolist())"
    environment = os.environ | dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.stdout.strip() == str(model.generate(torch.arange(5)[None]).tolist()), done.stderr
    assert "compiled at every start" in done.stderr


def test_the_public_functions_and_methods_name_their_arguments():
    exported = [getattr(package, name) for package in (longctx, lit_modules) for name in package.__all__]
    documented = {each.__name__: each for each in exported if each is not longctx.LongctxError}
    for kind in (LanguageModel, Cache, Tokenizer, TextGenerator):
        methods = {name: each for name, each in vars(kind).items() if inspect.isfunction(each) and name[0] != "_"}
        documented |= {f"{kind.__name__}.{name}": each for name, each in methods.items()}
    missing = {}
    for name, function in documented.items():
        docs = " ".join(inspect.getdoc(each) or "" for each in getattr(function, "__mro__", [function]))
        arguments = inspect.signature(function).parameters.keys() - {"self", "options"}
        if not docs or (absent := arguments - set(re.findall(r"\w+", docs))):
            missing[name] = sorted(absent) if docs else "no docstring"
    assert not missing, "\n".join(f"{name}: {absent}" for name, absent in missing.items())
