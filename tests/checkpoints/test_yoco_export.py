import os
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
import torch

import longctx
from longctx.cli import app
from tests.helpers import VOCAB, assert_close, saved, tiny_model

YOCOS = ["yoco", "yoco_window", "yoco_recall", "yoco_delta_looped", "yoco_mamba_indexed"]
pytestmark = pytest.mark.parametrize("variant", YOCOS)

LENGTH = 270  # more than one of the modelling file's chunks
IDS = torch.randint(VOCAB, (2, LENGTH), generator=torch.Generator().manual_seed(0))
MASK = torch.ones(2, LENGTH, dtype=torch.bool)
MASK[1, :7] = MASK[1, 250:262] = False


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The folder of the exports, and what transformers made of each."""
    folder = tmp_path_factory.mktemp("exported")
    with chdir(folder):
        for variant in YOCOS:
            saved(tiny_model(variant), f"{variant}-native")
            app(["convert", "native-to-hf", f"{variant}-native", variant], standalone_mode=False)
        torch.save((IDS, MASK), "inputs.pt")
        command = [sys.executable, Path(__file__).with_name("run_exported.py"), *YOCOS]
        subprocess.run(command, check=True, env=os.environ | {"HF_MODULES_CACHE": str(folder / "modules")})
        return folder, torch.load("results.pt")


def test_transformers_gives_our_logits_and_loss(exported, variant):
    model, theirs = tiny_model(variant), exported[1][variant]
    assert_close(theirs["logits"], model(IDS))
    assert_close(theirs["loss"], torch.div(*model.loss(IDS[:, :-1], IDS[:, 1:])))
    assert_close(theirs["pieces"][MASK], model(IDS, MASK)[MASK])


def test_generate_gives_our_tokens_from_one_cache(exported, variant):
    theirs = exported[1][variant]
    assert theirs["greedy"].equal(tiny_model(variant).generate(IDS, MASK, max_new_tokens=12))
    assert theirs["widths"] == [LENGTH, *[1] * 23]  # the prompt passes through the lower half only
    assert theirs["kv_layers"] == 1
    assert torch.equal(*theirs["beams"])


@pytest.mark.parametrize("suffix", ["", "-again"])
def test_the_folder_loads_back_and_none_of_its_code_runs(exported, variant, suffix):
    folder = exported[0] / f"{variant}{suffix}"
    assert (folder / "modeling_yoco.py").is_file()
    (folder / "modeling_yoco.py").write_text("raise SystemExit('the code ran')")
    loaded, model = longctx.load(folder), tiny_model(variant)
    assert loaded.config.stored() == model.config.stored()
    assert loaded(IDS).equal(model(IDS))
