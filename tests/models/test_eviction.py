import json
import shutil
import sys
from itertools import pairwise, permutations
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import longctx
from longctx.cache.eviction import EvictingCache
from longctx.errors import CheckpointError, ConfigError
from longctx.inference.prefix_files import open_folder
from longctx.kernels.kv import DenseKVView
from longctx.loading.distributed import build_on_ranks
from longctx.loading.sources import open_with
from longctx.system.imports import naming
from longctx.tokenizers import open_tokenizer
from tests.helpers import REFERENCE, VOCAB, assert_close, prose, random_ids, saved, tiny_config, tiny_model
from tests.inference.scheduling import ask, scheduler_for
from tests.processes import on_ranks

BLOCK, WINDOW, SINKS = 16, 5, 2
SMALL = {"block_size": BLOCK, "window": WINDOW, "sinks": SINKS}
OWN = f"{__name__}."


class Knorm(longctx.Eviction):
    budget = "head"

    def score(self, layer):
        return -layer.keys.norm(dim=-1)


class KeyDiff(longctx.Eviction):
    def score(self, layer):
        return -F.cosine_similarity(layer.keys, F.normalize(layer.keys, dim=-1).mean(1, keepdim=True), dim=-1)


class Everything(longctx.Eviction):
    """Its choice changes if anything that it sees is wrong."""

    budget = "model"

    def score(self, layer):
        attention = (layer.queries.unflatten(0, (len(layer.keys), -1)) @ layer.keys[:, None].mT).amax((1, 2))
        return attention + layer.hidden_states.sum(-1) + layer.values.sum(-1)


class Transposed(longctx.Eviction):
    def score(self, layer):
        return layer.keys.sum(-1).T


class NotANumber(longctx.Eviction):
    def score(self, layer):
        return layer.keys.sum(-1) * torch.nan


METHODS = ["kvzip", "learned", OWN + "Everything"]


@pytest.fixture(autouse=True)
def named():
    with naming([OWN + each.__name__ for each in longctx.Eviction.__subclasses__()]), torch.no_grad():
        yield


def evicting(method, variant="llama", keep=0.3, eviction=SMALL, **settings):
    settings |= {"compression": {"keep": 1, "scorer_dim": 8}} if method == "learned" else {}
    return tiny_model(variant, eviction={"method": method, "keep": keep} | eviction, **settings)


@pytest.fixture
def choices(monkeypatch):
    """What each layer chose of each block, in the order of the calls."""
    found, evict = [], EvictingCache.evict
    monkeypatch.setattr(EvictingCache, "evict", lambda self, chosen: found.append(chosen) or evict(self, chosen))
    return found


def read(model, ids, edges=()):
    cache = model.new_cache()
    parts = [model(ids[:, start:stop], cache=cache) for start, stop in pairwise([0, *edges, ids.shape[1]])]
    return torch.cat(parts, 1), cache


@pytest.mark.parametrize("method", METHODS)
def test_keeping_everything_equals_the_dense_model(method):
    model, ids = evicting(method, keep=1), random_ids(2, 150)
    assert_close(read(model, ids, [70])[0], model(ids))


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("method", METHODS)
def test_it_equals_attention_under_a_mask(method, backend, choices, monkeypatch):
    length, model = 300, evicting(method, keep=0.4, backend=backend)
    actual, _ = read(model, ids := random_ids(1, length), [37, *range(200, 250)])
    kept = iter(F.pad(torch.cat(choices[layer::2], 1), (0, length % BLOCK), value=True) for layer in range(2))
    queries, keys = torch.arange(length)[:, None], torch.arange(length)

    def attend(view, q, *_):
        sees = (keys <= queries) & (next(kept)[:, None] | (keys >= queries - queries % BLOCK - WINDOW))
        q, k, v = (x.transpose(1, 2) for x in (q, view.keys, view.values))
        return F.scaled_dot_product_attention(q, k, v, sees.repeat_interleave(2, 0), enable_gqa=True).transpose(1, 2)

    dense = model(ids)
    monkeypatch.setattr(DenseKVView, "attend", attend)
    assert_close(actual, model(ids))
    assert (actual - dense).abs().max() > 0.1
    assert all(chosen[:, :SINKS].all() for chosen in choices[:2])


@pytest.mark.parametrize(
    ("method", "variant"),
    [("learned", "llama"), ("learned", "smollm3"), ("kvzip", "qwen2"), ("kvzip", "qwen3_5")]
    + [(METHODS[2], variant) for variant in ("gemma3", "phi3", "granite_hybrid")],
)
def test_a_cache_depends_on_its_tokens_alone(method, variant):
    model, ids = evicting(method, variant), random_ids(2, 90)
    expected, _ = read(model, ids)
    assert_close(read(model, ids, range(1, 90))[0], expected)
    assert_close(read(model, ids[1:], [7, 32, 33, 60])[0], expected[1:])
    first, cache = read(model, ids[:, :41])
    longctx.save_cache(model, cache, "cache")
    for copy in (cache.fork(), longctx.load_cache(model, "cache"), cache):
        assert_close(torch.cat([first, model(ids[:, 41:], cache=copy)], 1), expected)
    losses = F.cross_entropy(expected[:, :-1].mT, ids[:, 1:], reduction="none")
    assert_close(model.token_losses(ids[:, :-1], ids[:, 1:], as_decoded=True), losses)


def test_padded_rows_and_drafts_give_the_replies_of_each_row_alone():
    ids, mask = random_ids(2, 9).repeat(1, 5), torch.arange(45) >= torch.tensor([[0], [11]])
    model = evicting("kvzip")
    alone = torch.cat([model.generate(row[None, own], max_new_tokens=60) for row, own in zip(ids, mask, strict=True)])
    assert model.generate(ids, mask, 60).equal(alone)
    assert evicting("kvzip", speculation="ngram").generate(ids, mask, 60).equal(alone)


def test_a_method_sees_the_activations_of_the_model():
    model, ids, seen = evicting("kvzip", "qwen3", keep=1), random_ids(1, 3 * BLOCK), {}
    attention = model.model.layers[1].self_attn
    with attention.register_forward_pre_hook(lambda _, inputs: seen.update(x=inputs[0], rotations=inputs[2])):
        model(ids)
    q, k, v = (each[0, BLOCK:].transpose(0, 1) for each in attention.project(seen["x"], seen["rotations"]))
    unrotated = attention.k_norm(attention.k_proj(seen["x"]).unflatten(-1, (2, -1)))[0].transpose(0, 1)

    class Checking(Knorm):
        def score(self, layer):
            if (layer.index, layer.start) == (1, BLOCK):
                following = layer.continuation(ids[0, 2 * BLOCK :].tolist())
                assert_close(torch.cat([layer.hidden_states, following.hidden_states]), seen.pop("x")[0, BLOCK:])
                assert_close(torch.cat([layer.queries, following.queries], 1), q)
                assert_close(torch.cat([layer.keys, following.keys], 1), k)
                assert_close((layer.values, layer.unrotated_keys), (v[:, :BLOCK], unrotated[:, BLOCK : 2 * BLOCK]))
            return super().score(layer)

    model.eviction_method = Checking()
    model.prefill(ids[:, : 2 * BLOCK])
    assert "x" not in seen


@pytest.mark.parametrize(("press", "method"), [("knorm", "Knorm"), ("adakv_keydiff", "KeyDiff")])
def test_a_press_chooses_the_tokens_that_kvpress_does(press, method, choices):
    expected = load_file(REFERENCE / "kvpress.safetensors")
    settings = {"method": OWN + method, "keep": 0.25, "block_size": expected["ids"].shape[1], "window": 0, "sinks": 0}
    model = longctx.load(REFERENCE / "kvpress", [f"model.eviction.{name}={x}" for name, x in settings.items()])
    model.prefill(expected["ids"])
    assert torch.stack(choices).equal(expected[press])


@pytest.mark.parametrize("length", [20, 4096, 4606])
def test_evicted_tokens_free_their_memory(length):
    model = evicting("learned", keep=0.2, eviction={}, max_position_embeddings=8192)
    model.prefill(random_ids(1, length), cache=(cache := model.new_cache()))
    model(random_ids(1, 1), cache=cache)  # which allocates for the next steps
    planned, dense = (each.cache_size(length, torch.float32).total(length) for each in (model, tiny_model("llama")))
    assert 0.2 * dense < cache.nbytes <= planned
    assert planned < 0.45 * dense or length == 20


def test_heads_that_keep_much_attend_sparsely():
    ids, long = random_ids(1, 5200), {"keep": 0.9, "eviction": {}, "max_position_embeddings": 8192}
    sparse = evicting(OWN + "Knorm", sparse_attention=True, attention_threshold=0, **long)
    (actual, cache), (expected, _) = (
        read(each, ids, range(5110, 5130)) for each in (sparse, evicting(OWN + "Knorm", **long))
    )
    assert all(pages.sketches for pages in cache.sequences[0].layers[0].pages)
    assert_close(actual, expected)


def test_going_back_over_a_blocks_end_forgets_the_later_sketches():
    model = evicting(OWN + "Knorm", keep=0.9, eviction={}, max_position_embeddings=8192, sparse_attention=True)
    ids, (_, cache) = random_ids(1, 6), read(model, random_ids(1, 5118))
    expected, (sequence,) = model(ids[:, :1], cache=cache.fork()), cache.sequences
    before = sequence.snapshot()
    model(ids, cache=cache)
    sequence.truncate(5118, before)
    assert_close(model(ids[:, :1], cache=cache), expected)


def test_kvzip_follows_a_change_of_the_weights():
    used, fresh, ids = evicting("kvzip"), evicting("kvzip"), random_ids(1, 60)
    used.prefill(ids)
    for model in (used, fresh):
        model.model.layers[0].self_attn.o_proj.weight[:, :16] *= 0.01
    assert used.prefill(ids).equal(fresh.prefill(ids))


def test_a_dense_and_an_evicting_model_refuse_each_others_caches():
    for model, other in permutations([evicting("kvzip"), tiny_model("llama")]):
        with pytest.raises(ConfigError, match="differ in eviction"):
            model.prefill(random_ids(1, 3), cache=other.new_cache())


@pytest.mark.parametrize("method", METHODS)
def test_the_server_answers_a_second_question_from_its_folder(method):
    model, document = evicting(method), np.random.default_rng(0).integers(VOCAB, size=200).tolist()
    with open_folder(Path("prefixes")) as folder:
        ask(scheduler_for(model, folder=folder), [*document, 1, 2, 3])
    with open_folder(Path("prefixes")) as folder:
        answer = ask(scheduler_for(model, folder=folder), prompt := [*document, 4, 5, 6, 7])
    assert answer.cached > 150
    assert answer.tokens == model.generate(torch.tensor([prompt]), None, len(answer.tokens))[0].tolist()


def logits_on_ranks(ids, ranks):
    with naming([METHODS[2]]), torch.no_grad():
        given = [[f"model.eviction.{name}={x}" for name, x in (SMALL | {"method": each}).items()] for each in METHODS]
        chosen = [open_with(folder, [*own, "model.eviction.keep=0.3"]) for folder in ("two", "one") for own in given]
        return [read(build_on_ranks(each, "cpu", tp_size=ranks), ids)[0] for each in chosen]


def test_two_ranks_evict_what_one_does():
    saved(evicting("learned", out_bias=True), "two")
    saved(evicting("learned", n_kv_heads=1), "one")
    assert_close(on_ranks(2, logits_on_ranks, ids := random_ids(1, 60), 2), logits_on_ranks(ids, 1))


@pytest.mark.parametrize(
    ("variant", "eviction", "words"),
    [
        *((variant, {"method": "kvzip"}, "it is for Llama-style models") for variant in ("yoco", "gpt2")),
        ("beacon", {"method": "kvzip"}, "it has beacons"),
        ("mistral", {"method": "kvzip"}, "no layer of it keeps every token"),
        ("gemma4", {"method": "kvzip"}, "share keys and values"),
        ("windowed_heads", {"method": "kvzip"}, "windows from `compress`"),
        ("llama", {"keep": 0.5}, "needs `longctx compress`"),
        ("llama", {"method": "kvzap"}, "Did you mean kvzip"),
        ("llama", {"method": "kvzip", "keep": 0}, "model.eviction.keep=0 is not valid"),
        ("llama", {"method": "kvzip", "window": 600}, "window=600 exceeds the block"),
    ],
)
def test_what_cannot_evict_is_refused(variant, eviction, words):
    with pytest.raises(ConfigError, match=words):
        tiny_config(variant, eviction=eviction)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (OWN + "Transposed", r"returned \[16, 2\]. Return a tensor \[kv_heads, T\]"),
        (OWN + "NotANumber", "returned NaN"),
        (OWN + "Missing", "cannot be imported"),
        ("pathlib.Path", "is no Eviction"),
        ("longctx.Eviction", "does not say how to score"),
    ],
)
def test_a_wrong_method_is_named(name, words):
    with naming([name]), pytest.raises(ConfigError, match=words):
        evicting(name).prefill(random_ids(1, BLOCK))


@pytest.fixture
def mine(monkeypatch, pytestconfig):
    """A module of the user's that leaves a file when it is imported."""
    example = (pytestconfig.rootpath / "docs/examples/small_keys.py").read_text()
    Path("mine.py").write_text(example + "open('imported', 'w').close()\n")
    Path("text.txt").write_text(prose(900))
    saved(tiny_model("llama", vocab_size=264), "model", open_tokenizer("bytes"))
    monkeypatch.syspath_prepend(Path.cwd())
    yield [f"model.eviction.{name}={x}" for name, x in (SMALL | {"method": "mine.SmallKeys"}).items()]
    sys.modules.pop("mine", None)


def test_no_file_makes_it_import_a_module_that_the_user_did_not_name(mine, cli):
    generate = ["generate", "--prompt", prose(20), "--max-new-tokens", 2]
    assert cli(*generate, "--checkpoint", "model", *mine, "--save-cache", "cache").status == 0
    Path("imported").unlink()
    del sys.modules["mine"]
    header = json.loads(Path(shutil.copytree("model", "theirs"), "config.json").read_text())
    header["model"]["eviction"] = {"method": "mine.SmallKeys"}
    Path("theirs/config.json").write_text(json.dumps(header))
    commands = [[*generate, "--cache", "cache"], [*generate, "--checkpoint", "theirs"], ["serve", "theirs"]]
    commands.append(["chat", shutil.copytree("theirs", "owner/mine.SmallKeys")])  # a name is no consent
    for command in (
        *commands,
        ["bench", "prefill", "--checkpoint", "theirs"],
        ["eval", "eviction", "--checkpoint", "theirs"],
    ):
        assert "--trust-code" in cli(*command).error
    with pytest.raises(ConfigError, match="trust_code=True"):
        longctx.load("theirs")
    assert longctx.load("theirs", ["model.eviction=null"]).eviction_method is None
    assert not Path("imported").exists()
    assert cli(*commands[0], "--trust-code").status == 0
    assert type(longctx.load("theirs", trust_code=True).eviction_method).__name__ == "SmallKeys"


def test_a_cache_does_not_outlive_its_method(mine):
    model = longctx.load("model", mine)
    longctx.save_cache(model, read(model, random_ids(1, 40))[1], "cache")
    with pytest.raises(CheckpointError, match="differ in eviction"):
        longctx.load_cache(longctx.load("model", [*mine, "model.eviction.keep=0.5"]), "cache")
    Path("mine.py").write_text(Path("mine.py").read_text().replace("-layer", "layer"))
    assert longctx.load_cache(model, "cache").lengths == [40]  # this model still has the old code
    del sys.modules["mine"]
    with pytest.raises(CheckpointError, match="differ in code"):
        longctx.load_cache(longctx.load("model", mine), "cache")


def test_one_command_compares_the_example_with_the_built_in_methods(mine, cli):
    command = ["eval", "eviction", "--checkpoint", "model", "--method", "mine.SmallKeys", "--data", "text.txt"]
    rows = cli(*command, "--keep", 0.2, "--keep", 1, "--samples", 1, *mine[:-1], "--json").json["results"]
    assert [row["method"] for row in rows[::2]] == ["dense", "kvzip", "learned", "mine.SmallKeys"]
    for small, whole in zip(rows[1::2], rows[2::2], strict=True):
        assert whole["kl"] < 1e-6 < 1e-3 < small["kl"]
        assert small["cache_bytes"] < rows[0]["cache_bytes"] / 2
    assert Path("eviction.png").read_bytes().startswith(b"\x89PNG")
    assert "too few blocks" in cli(*command, "--force").error
    command[3] = saved(tiny_model("granite_hybrid", vocab_size=264), "hybrid", open_tokenizer("bytes"))
    hybrid = cli(*command, "--keep", 0.2, "--samples", 1, *mine[:-1], "--json", "--force")
    assert (len(hybrid.json["results"]), "`learned` is left out" in hybrid.err) == (3, True)


@pytest.mark.parametrize(
    "command",
    [
        ["eval", "perplexity", "--data", "text.txt", "--max-tokens", 400],
        ["eval", "needle", "--length", 300, "--depth", 0.5, "--trials", 1],
        ["eval", "ruler", "--length", 512, "--task", "niah_single_1", "--samples", 1],
        pytest.param(["bench", "prefill", "--length", 40, "--repeats", 1, "--no-peer"], marks=pytest.mark.slow),
    ],
    ids=lambda command: command[1],
)
def test_a_command_runs_a_users_method(mine, cli, command):
    Path("mine.py").write_text(Path("mine.py").read_text().replace("return", "open('scored', 'w').close(); return"))
    assert cli(*command, "--checkpoint", "model", *mine).status == 0
    assert Path("scored").exists()
