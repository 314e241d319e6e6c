"""Polar Sparsity's reference cases."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

from longctx.kernels.reference import as_mask
from tests.helpers import REFERENCE

FOLDER = REFERENCE / "sparse_opt"
SETUP = json.loads((FOLDER / "cases.json").read_text())
EXPECTED = load_file(FOLDER / "expected.safetensors")


def import_arguments(name, folder=FOLDER):
    case, arguments = SETUP["cases"][name], ["convert", "hf-to-native", folder / "model", name]
    if case["topk_dir"]:
        arguments += ["--mlp-routers", folder / "routers/mlp", "--topk", folder / case["topk_dir"]]
    if case["head_density"]:
        arguments += ["--attn-routers", folder / "routers/attn", f"model.sparse.attn_topk={case['head_density']}"]
    return arguments


def imported(cli, name):
    outcome = cli(*import_arguments(name))
    assert outcome.status == 0, outcome.err
    return Path(name).resolve()


def decode_case(model):
    """The logits and selections of the decoding steps, as the reference lays them out."""
    ids, config, start = EXPECTED["input_ids"], model.config, SETUP["prefill_length"]
    steps, cache = SETUP["decode_steps"], model.new_cache()
    found = {
        "neurons": torch.ones(steps, config.n_layers, config.mlp_dim, dtype=torch.bool),
        "heads": torch.ones(steps, config.n_layers, len(ids), config.n_heads, dtype=torch.bool),
    }

    def note(router, _, chosen):
        if chosen is not None:
            mask = router.tp_group.all_gather(as_mask(chosen, router.units // router.tp_group.size).float())
            found["neurons" if chosen.ndim == 1 else "heads"][cache.lengths[0] - start, router.layer] = mask.squeeze()

    for name, module in model.named_modules():
        if name.endswith("_router"):
            module.register_forward_hook(note)
    model.prefill(ids[:, :start], cache=cache)
    return found | {"logits": torch.cat([model(token, cache=cache) for token in ids[:, start:].split(1, 1)], 1)}


def assert_matches(found, name):
    for kind in ("heads", "neurons"):
        assert found[kind].equal(EXPECTED[f"{name}.{kind}"]), kind
    torch.testing.assert_close(found["logits"], EXPECTED[f"{name}.logits"], atol=1e-4, rtol=0)
