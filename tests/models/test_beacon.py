import json
import math
import shutil
import warnings
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import longctx
from longctx.errors import ConfigError
from longctx.kernels import IGNORE
from longctx.kernels.pages import page_stop
from longctx.models.beacon.model import RatioWarning
from longctx.models.beacon.windows import Cursor, WindowSchedule
from longctx.models.llama.beacon_config import BeaconConfig
from longctx.planning.work import cache_bytes
from tests.helpers import REFERENCE, assert_close, random_ids, saved, tiny_config, tiny_model

CASES = sorted(path.name for path in (REFERENCE / "beacon").iterdir())
pytestmark = pytest.mark.filterwarnings("ignore::longctx.models.base.LengthWarning")


def case(name, *overrides):
    return longctx.load(REFERENCE / "beacon" / name, overrides), load_file(
        REFERENCE / "beacon" / name / "expected.safetensors"
    )


def beacon_model(base=None, **beacon):
    return tiny_model(
        "llama", **(base or {}), beacon={"window": 8, "ratio": 2, "trained_ratios": [1, 2, 4, 8]} | beacon
    )


def sizes(cache):
    first, *_, last = cache.sequences[0].layers
    cursor = last.cursor
    assert first.pages[0].length == cursor.held
    return [cursor.sink, cursor.memory, cursor.slots]


def in_pieces(model, ids, cuts):
    cache = model.new_cache()
    return torch.cat([model(ids[:, a:b], cache=cache) for a, b in pairwise([0, *sorted(cuts), ids.shape[1]])], 1)


def by_the_definition(model, ids, ratios, turn):
    """One row, a slot at a time, with keys held unturned. `turn(x, positions, reach)` rotates."""
    beacon, decoder, width = model.beacon, model.model, model.config.resolved_head_dim
    held, logits = [{"settled": [], "open": []} for _ in decoder.layers], []

    def feed(x, is_beacon, position, hidden, reach):
        for layer, own in zip(decoder.layers, held, strict=True):

            def project(name, x, attention=layer.self_attn):
                return getattr(
                    attention, f"beacon_{name}_proj" if is_beacon and name in beacon.param else f"{name}_proj"
                )(x)

            q, k, v = (project(name, layer.input_layernorm(x)).view(-1, width) for name in "qkv")
            own["open"].append((k, v, position, is_beacon))
            seen = [(k, v, place) for place, (k, v, *_) in enumerate(own["settled"])]
            seen += [
                (k, v, len(own["settled"]) + place) for i, (k, v, place, _) in enumerate(own["open"]) if i not in hidden
            ]
            keys = torch.stack([turn(k, place, reach) for k, _, place in seen]).repeat_interleave(2, 1)
            weights = (torch.einsum("hd,thd->ht", turn(q, seen[-1][2], reach), keys) / width**0.5).softmax(-1)
            values = torch.stack([v for _, v, _ in seen]).repeat_interleave(2, 1)
            x = x + project("o", torch.einsum("ht,thd->hd", weights, values).view(1, 1, -1))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return x

    window, stride, filled, closed = beacon.window, beacon.step, 0, 0
    for token in ids:
        r, slots = ratios[closed % len(ratios)], held[0]["open"]
        reach = len(held[0]["settled"]) + window + (stride // r if r and beacon.interleaves else 0)
        logits.append(
            model.lm_head(decoder.norm(feed(decoder.embed_tokens(token[None, None]), False, len(slots), (), reach)))
        )
        filled += 1
        count = 0 if not r else filled % r == 0 if beacon.interleaves else stride // r * (filled == window)
        for j in range(count):
            hidden = set()
            if beacon.attn != "full-coverage":
                hidden = {*range((j + 1) * r, window), *range(j * r * (beacon.attn == "segmentation"))}
                hidden |= set() if beacon.attend_prev else set(range(window, window + j))
            feed(decoder.beacon_embed_tokens.weight[None], True, len(slots) - len(hidden), hidden, reach)
        if filled == window:
            for own in held:
                own["settled"] += own["open"][: beacon.sink_size * (closed == 0)]
                own["settled"] += [slot for slot in own["open"] if slot[3]] if r else own["open"][:stride]
                own["open"] = [(k, v, place, False) for place, (k, v, *_) in enumerate(own["open"][stride:window])]
            filled, closed = window - stride, closed + 1
    return torch.cat(logits, 1)


def turner(frequencies):
    def turn(x, position, reach):
        rates, magnitude = frequencies(reach)
        angles, (a, b) = torch.cat([rates, rates]) * position, x.chunk(2, -1)
        return magnitude * (x * angles.cos() + torch.cat([-b, a], -1) * angles.sin())

    return turn


PAIRS = torch.arange(4)
PLAIN = turner(lambda _: (1e4 ** (-PAIRS / 4), 1))


def test_all_the_authors_cases_are_here():
    assert len(CASES) == 14


@pytest.mark.parametrize("name", CASES)
def test_the_authors_numbers(name):
    model, expected = case(name)
    ids, targets = expected["input_ids"], F.pad(expected["labels"][:, 1:], (0, 1), value=IGNORE)
    cache, after = model.new_cache(), model.new_cache()
    tokens = expected["greedy_tokens"]
    steps = [
        model.prefill(ids, cache=after),
        *(model(token, cache=after)[:, 0] for token in tokens[:, :-1].split(1, 1)),
    ]
    logits = {"logits": model(ids, cache=cache), "greedy_logits": torch.stack(steps, 1)}
    torch.testing.assert_close(logits, {key: expected[key] for key in logits}, atol=1e-4, rtol=0)
    assert model.generate(ids, max_new_tokens=12).equal(tokens)
    assert [sizes(cache), sizes(after)] == [
        expected[key].tolist() for key in ("memory_sizes", "memory_sizes_after_greedy")
    ]

    found = {
        "eval_loss": torch.div(*model.loss(ids, targets)),
        "eval_row_loss": model.token_losses(ids, targets).sum(1) / (targets != IGNORE).sum(1),
        "train_loss": torch.div(*model.train().loss(ids, targets)),
    }
    found["train_loss"].backward()
    found |= {f"grad.{key}": parameter.grad for key, parameter in model.named_parameters() if "beacon" in key}
    wanted = {key: value for key, value in expected.items() if key.endswith("loss") or key.startswith("grad.")}
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", [name for name in CASES if name != "mix_adapt"])
@settings(max_examples=4)
@given(cuts=st.sets(st.integers(1, 74), min_size=1, max_size=20))
def test_how_the_input_is_split_changes_no_logit(name, cuts):
    model, expected = case(name)
    assert_close(in_pieces(model, expected["input_ids"], cuts), expected["logits"])


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_row_equals_that_row_alone(name, side):
    (model, _), rows = case(name), [random_ids(1, length)[0] for length in (5, 70, 33)]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side=side)
    model.prefill_chunk_size = 20
    for row, logits, mask, new in zip(
        rows, model(ids, ids >= 0), ids >= 0, model.generate(ids, ids >= 0, 14), strict=True
    ):
        assert_close(logits[mask], model(row[None])[0])
        assert new.equal(model.generate(row[None], None, 14)[0])
    model.train()
    assert_close(
        model.loss(ids, ids, ids >= 0), tuple(map(sum, zip(*(model.loss(x[None], x[None]) for x in rows), strict=True)))
    )


@pytest.mark.parametrize(
    "beacon",
    [
        {"pos": "append", "attn": "segmentation", "sink_size": 2, "stride": 4},
        {"pos": "append", "attn": "step-expansion", "stride": 6},
        {"pos": "append", "attn": "step-expansion", "stride": 4, "attend_prev": False, "ratio": [2, 0], "sink_size": 1},
        {"sink_size": 3, "param": ["q"], "parallel_window": 3},
        {"ratio": [0, 4, 1], "sink_size": 2, "param": [], "parallel_window": 2},
    ],
)
@torch.no_grad()
def test_what_the_authors_code_cannot_run_follows_the_definition(beacon):
    model, ids = beacon_model(ratio_mix="sequence", **beacon), random_ids(2, 27)
    expected = torch.cat([by_the_definition(model, row, model.beacon.ratio, PLAIN) for row in ids])
    assert_close(model(ids), expected)
    assert_close(in_pieces(model, ids, range(1, 27)), expected)  # so the first call is shorter than the window


def _dynamic(reach):
    return (1e4 * max(2 * reach / 14 - 1, 1) ** (8 / 6)) ** (-PAIRS / 4), 1


def _authors_yarn(reach):
    factor = max(1.25, reach / 14)
    low, high = (4 * math.log(14 / (2 * math.pi * beta)) / math.log(1e4) for beta in (128, 2))
    low, high = max(math.floor(low), 0), min(math.ceil(high), 7)
    share = ((PAIRS - low) / (high - low)).clamp(0, 1)
    return 1e4 ** (-PAIRS / 4) * (1 - share + share / factor), 1 + 0.07 * math.log(factor)


@pytest.mark.parametrize(
    ("scaling", "frequencies"),
    [({"type": "dynamic", "factor": 2}, _dynamic), ({"type": "yarn", "factor": 1.25}, _authors_yarn)],
)
@torch.no_grad()
def test_the_authors_rope_scaling_which_grows_with_the_memory(cli, scaling, frequencies):
    folder = Path(shutil.copytree(REFERENCE / "beacon/interleave", "scaled"))
    changes = {"rope_scaling": scaling, "max_position_embeddings": 14, "beacon_window": 8, "beacon_stride": 8}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    model, ids = longctx.load(folder), random_ids(1, 52)
    expected = by_the_definition(model, ids[0], [4], turner(frequencies))
    assert_close(in_pieces(model, ids, [3, 8, 9, 41]), expected)
    assert cli("convert", "native-to-hf", folder, "again").status == 0
    assert_close(longctx.load("again")(ids), expected)


def test_without_compression_it_is_the_base_model():
    folder, ids = saved(tiny_model("llama", eos_token_ids=[2]), "base"), random_ids(2, 30)
    base = longctx.load(folder)(ids)
    assert_close(longctx.load(folder, ["model.beacon.window=8", "model.beacon.ratio=0"])(ids), base)
    with pytest.warns(RatioWarning, match="untrained"):
        appended = longctx.load(folder, ["model.beacon.window=8", "model.beacon.ratio=2", "model.beacon.pos=append"])(
            ids
        )
    assert_close(appended[:, :8], base[:, :8])
    assert not torch.allclose(appended[:, 8:], base[:, 8:], atol=1e-2)


@pytest.mark.parametrize(("init", "token"), [("eos", 2), ("bos", 1)])
def test_missing_beacon_weights_start_as_copies(init, token):
    folder = Path(shutil.copytree(REFERENCE / "beacon/qwen2", "bare"))
    base = {name: tensor for name, tensor in load_file(folder / "model.safetensors").items() if "beacon" not in name}
    save_file(base, folder / "model.safetensors")
    changes = {"beacon_embed_init": init, "pad_token_id": token}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    model, ids = longctx.load(folder, ["model.beacon.param=[q,k,v,o]"]), random_ids(1, 40)
    added = {name: tensor for name, tensor in model.state_dict().items() if name not in base}
    assert added.pop("model.beacon_embed_tokens.weight").equal(base["model.embed_tokens.weight"][token, None])
    assert len(added) == 3 * 7
    assert all(tensor.equal(base[name.replace("beacon_", "")]) for name, tensor in added.items())
    model.train().loss(ids, ids)[0].backward()
    assert model.model.beacon_embed_tokens.weight.grad.any()  # whatever the pad token
    assert longctx.load(folder, ["model.beacon=null"]).state_dict().keys() == base.keys()


def test_a_ratio_that_was_never_trained_is_flagged():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        case("mix_sequence", "model.beacon.ratio=8")[0](random_ids(1, 20))
    with pytest.warns(RatioWarning, match=r"trained at \[2, 4, 8\], not at ratio 16"):
        case("mix_sequence", "model.beacon.ratio=16")[0](random_ids(1, 20))


def ratios(mix, length, *, seed=0, training=False, candidates=(0, 2, 4), positions=40):
    schedule = WindowSchedule(BeaconConfig(window=8, ratio=candidates, ratio_mix=mix), positions, seed, training)
    return [segment.ratio for segment in schedule.segments(Cursor(), length, length)]


def test_the_random_mixes():
    steps = ratios("step-random", 8 * 600)
    assert all(150 < count < 250 for count in Counter(steps).values())
    assert steps[:5] == ratios("step-random", 40) != ratios("step-random", 40, seed=1)
    assert {tuple(ratios("instance-random", 24, seed=seed)) for seed in range(30)} == {(r, r, r) for r in (0, 2, 4)}
    trained = [ratios("step-random", 39, seed=seed, training=True)[:-1] for seed in range(60)]
    assert {(each.count(0), each[-1] == 0) for each in trained} == {(0, False), (1, False)}


def test_adapting_takes_the_least_ratio_that_fits_the_whole_prompt():
    assert [ratios("adapt-10", length)[0] for length in (30, 31, 62, 63, 999)] == [0, 2, 2, 4, 4]
    model, expected = case("mix_adapt")
    model.prefill_chunk_size = 16
    assert_close(model.prefill(expected["input_ids"], cache=model.new_cache(500)), expected["logits"][:, -1])


@pytest.mark.parametrize("pos", ["interleave", "append"])
def test_a_batch_within_one_window_teaches_the_beacons_nothing_and_breaks_nothing(pos):
    model, ids = beacon_model(pos=pos).train(), random_ids(2, 8)
    total, count = model.loss(ids, ids)
    total.backward()
    assert (total.isfinite(), count) == (True, 16 if pos == "interleave" else 0)
    assert not any(parameter.grad.any() for name, parameter in model.named_parameters() if "beacon" in name)


@pytest.mark.parametrize("capacity", [None, 1024])
def test_the_cache_stays_near_what_the_ratio_allows(capacity):
    """The proportions of a window of 1,024 at 32,768 tokens."""
    model, dense = beacon_model(window=32, ratio=8), cache_bytes(tiny_model("llama"), 1024, torch.float32)
    cache, held = model.new_cache(capacity), set()
    for piece in random_ids(1, 1024).split(31, 1):
        model(piece, cache=cache)
        held.add(cache.nbytes)
    assert max(held) == dense / 1024 * page_stop(160) <= cache_bytes(model, 1024, torch.float32)  # 6.4x, in pages


@pytest.mark.parametrize(
    ("beacon", "message"),
    [
        ({"attn": "segmentation"}, "pos=append"),
        ({"attn": "step-expansion", "attend_prev": False}, "pos=append"),
        ({"stride": 512}, "stride equal to the window"),
        ({"stride": 2048, "pos": "append"}, "would skip text"),
        ({"ratio": 3}, "does not divide"),
        ({"ratio": [0, 3, 2048]}, "does not divide"),
        ({"ratio_mix": "adapt"}, "Unknown ratio mix"),
        ({"param": ["mlp"]}, "model.beacon.param"),
        ({"sink_size": 2000}, "above the window"),
    ],
)
def test_settings_that_cannot_work(beacon, message):
    with pytest.raises(ConfigError, match=message):
        tiny_config("llama", beacon=beacon)
