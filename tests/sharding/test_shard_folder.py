from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import longctx
from longctx import conversion
from tests.helpers import VARIANTS, saved, tiny_model
from tests.sparse_cases import FOLDER, imported


def assert_identical(a, b):
    torch.testing.assert_close(a, b, atol=0, rtol=0)


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
@pytest.mark.parametrize(
    "variant",
    [
        name if name in ("yoco", "gpt2", "opt_350m", "beacon_append") else pytest.param(name, marks=pytest.mark.slow)
        for name in VARIANTS
    ],
)
@settings(max_examples=4)
@given(vocab_size=st.integers(60, 99), kv_heads=st.sampled_from([1, 2, 8]), dtype=st.sampled_from(["fp32", "bf16"]))
def test_split_then_merge_is_bit_exact(variant, ranks, vocab_size, kv_heads, dtype):
    heads = {"n_self_heads": 8, "n_attn_heads": 8, "n_heads": 8, "n_attn_kv_heads": kv_heads, "n_kv_heads": kv_heads}
    heads |= {"compression": {"full_heads": [[kv_heads - 1], []], "window": 5}}
    own = {name: heads[name] for name in heads.keys() & VARIANTS[variant]}
    model = tiny_model(variant, dim=64, vocab_size=vocab_size, dtype=dtype, **own)
    form = model.flash_attn_format()
    with TemporaryDirectory() as name:
        source, shards, merged = (Path(name) / part for part in ("source", "shards", "merged"))
        saved(model, source)
        for layout in [None, "flat", *(["flash-attn"] if form and (form.splittable or ranks == 1) else [])]:
            conversion.shard(str(source), conversion.Target(shards, [], force=True), ranks, layout)
            conversion.merge(shards, conversion.Target(merged, [], force=True))
            for file in ("model.safetensors", "config.json"):
                assert (merged / file).read_bytes() == (source / file).read_bytes()


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_the_flash_attn_layout_is_flash_attns(cli, ranks):
    assert (
        cli("shard", "--world-size", ranks, "--checkpoint", imported(cli, "both"), "--layout", "flash-attn").status == 0
    )
    for rank in range(ranks):
        theirs = load_file(
            FOLDER / "tp" / (f"world{ranks}_rank{rank}.safetensors" if ranks > 1 else "full.safetensors")
        )
        assert_identical(load_file(f"shards-{ranks}/rank{rank}.safetensors"), theirs)


def test_six_heads_split_two_and_three_ways_and_four_only_flat(cli):
    shape = ["model=llama_tiny", "tokenizer=bytes", "model.dim=48", "model.n_heads=6", "model.n_kv_heads=6"]
    assert cli("init", "--out", "model", *shape).status == 0
    error = cli("shard", "--world-size", 4, "--checkpoint", "model").error
    assert all(part in error for part in ("6 heads", "4 ranks", "1, 2, 3, 6", "--layout flat"))
    assert (
        "holds GPT-2 and OPT"
        in cli("shard", "--world-size", 2, "--checkpoint", "model", "--layout", "flash-attn").error
    )
    assert [path.name for path in Path().iterdir()] == ["model"]
    for ranks, layout in [(2, "tensor"), (3, "tensor"), (4, "flat")]:
        assert cli("shard", "--world-size", ranks, "--checkpoint", "model", "--layout", layout).status == 0
        assert_identical(longctx.load(f"shards-{ranks}").state_dict(), longctx.load("model").state_dict())
        assert longctx.load_tokenizer(f"shards-{ranks}").vocab_size == 264


def test_a_missing_swapped_or_damaged_shard_is_named(cli, quick):
    assert cli("train", *quick).status == 0
    assert cli("shard", "--world-size", 4).status == 0
    one, two = Path("shards-4/rank1.safetensors"), Path("shards-4/rank2.safetensors")
    content = one.read_bytes()
    one.unlink()
    assert "lacks rank1.safetensors" in cli("merge", "shards-4", "merged").error
    one.write_bytes(two.read_bytes())
    assert "rank1.safetensors was written as rank2.safetensors" in cli("merge", "shards-4", "merged").error
    for damaged in (content[:-1] + bytes([content[-1] ^ 1]), content[:-9]):
        one.write_bytes(damaged)
        assert "rank1.safetensors" in cli("merge", "shards-4", "merged").error
    assert not Path("merged").exists()
