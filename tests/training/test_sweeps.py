import json
from pathlib import Path

import pytest

from longctx.checkpoints.runs import Run
from longctx.config.sweep import expand_sweep
from longctx.errors import ConfigError


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        (["optim.lr=1e-3,3e-3", "seed=1"], ["optim.lr=0.001", "optim.lr=0.003"]),
        (
            ["seed=range(0,2)", "model=glob(opt_1*)"],
            [f"seed={n},model=opt_{size}" for n in (0, 1) for size in ("125m", "1_3b")],
        ),
        (["optim.betas=[0.9,0.95]", "data.path=a b/${x} é", "run_dir='a,b'"], ["run"]),
    ],
)
def test_what_a_sweep_expands_to(arguments, names):
    runs = expand_sweep(arguments)
    assert list(runs) == names
    assert names != ["run"] or runs["run"] == arguments


@pytest.mark.parametrize("argument", ["optim.lr=interval(0,1)", "run_dir=a,b", "model=glob(none*)", "data.path=é(,ü"])
def test_what_cannot_be_swept(argument):
    with pytest.raises(ConfigError, match=r"sweep|swept|no run"):
        expand_sweep([argument])


def test_a_sweep_goes_on_where_it_stopped_and_ends_in_a_table_and_a_plot(cli, quick):
    sweep = ["train", "--multirun", *quick, "optim.lr=1e-3,3e-3", "--json"]
    assert [row["step"] for row in cli(*sweep, "trainer.stop_at=2").json["runs"]] == [2, 2]
    result = cli(*sweep).json
    assert [(row["optim.lr"], row["step"]) for row in result["runs"]] == [(1e-3, 6), (3e-3, 6)]
    assert [Run(Path(row["run"])).steps() for row in result["runs"]] == [[2, 6]] * 2
    assert result["runs"][1]["val_loss"] == cli("train", *quick, "run_dir=alone", "--json").json["val_loss"]
    assert Path(result["plot"]).read_bytes().startswith(b"\x89PNG")
    assert cli(*sweep).json == result == cli("runs", "--json").json
    folder = Path(result["plot"]).parent
    assert "seed was 0 and is 1" in cli(*sweep, f"run_dir={folder}", "seed=1").error
    assert json.loads((folder / "sweep.json").read_text())["format_version"] == 1
    assert "no run in" in cli("runs", "elsewhere").error
