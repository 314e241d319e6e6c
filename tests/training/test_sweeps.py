import gc
import json
import signal
import sys
import weakref
from functools import partial
from pathlib import Path

import pytest

from longctx.checkpoints.runs import Run
from longctx.config.compose import compose
from longctx.config.overrides import parse_overrides
from longctx.config.sweep import expand_sweep
from longctx.errors import ConfigError
from longctx.lit_modules import LanguageModelModule
from longctx.training import run_folder
from tests.processes import Forked
from tests.test_files import files_of_at_most, killed_command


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


@pytest.mark.parametrize("form", ["{}", "choice({})"])
@pytest.mark.parametrize(
    ("typed", "paths"),
    [
        ("1.9,1.10,1.1", [["1.9"], ["1.10"], ["1.1"]]),
        ("2024_01,2024_02", [["2024_01"], ["2024_02"]]),
        ("my book.txt, it's é (1).txt,TRUE", [["my book.txt"], ["it's é (1).txt"], ["TRUE"]]),
        ("'a,b',c\\,d,[1.10,1e3]", [["a,b"], ["c,d"], ["1.10", "1e3"]]),
    ],
)
def test_a_swept_path_stays_as_typed(form, typed, paths):
    runs = expand_sweep([f"data.path={form.format(typed)}"])
    assert [compose(parse_overrides(each)).data.path for each in runs.values()] == paths
    assert typed != "1.9,1.10,1.1" or list(runs) == ["data.path=1.9", "data.path=1.10", "data.path=1.1"]


def test_swept_stages_stay_as_typed():
    runs = expand_sweep(["stages=[{share: 1, seq_len: 32}],[{share: 1, seq_len: 64}]"])
    assert [compose(parse_overrides(each)).stages[0].seq_len for each in runs.values()] == [32, 64]


@pytest.mark.parametrize(
    "argument",
    [
        "optim.lr=interval(0,1)",
        "run_dir=a,b",
        "model=glob(none*)",
        "data.path=é(,ü",
        "data.path=sort(1.10,1)",
        "seed=1,",
    ],
)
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


@pytest.fixture
def sweep(cli, quick):
    def run(*more, rates="1e-3,3e-3"):
        return cli("train", "-m", *quick, "trainer.max_steps=2", f"optim.lr={rates}", "run_dir=s", *more, "--json")

    return run


def results(outcome):
    return [(row["finished"], row["val_loss"]) for row in outcome.json["runs"]]


@pytest.mark.parametrize("stop", ["a refusal", "a kill"])
def test_an_old_run_never_passes_for_the_one_that_was_to_replace_it(sweep, monkeypatch, stop):
    old = results(sweep())
    if stop == "a refusal":
        assert "No file or folder" in sweep("data.path=missing", "--force").error
        assert "No file or folder" in sweep("data.path=missing").error
        assert results(sweep()) == old
        return
    with monkeypatch.context() as patch:
        patch.setattr(run_folder, "create", lambda *_, **__: sys.exit(137))
        assert sweep("seed=1", "--force").status == 137
    assert "seed was 0 and is 1" in sweep("seed=1").error  # of the second run
    assert Run(Path("s/optim.lr=0.001")).experiment().seed == 1


def test_a_sweep_that_meets_a_full_disk_shows_no_result_and_goes_on(cli, sweep):
    expected = results(sweep("run_dir=straight"))
    with files_of_at_most(50_000):
        outcome = sweep()
    assert "Free some space" in outcome.error
    assert results(cli("runs", "s", "--json")) == [(False, None)]
    assert results(sweep()) == expected


def test_a_paused_or_diverged_run_is_not_shown_as_finished(sweep):
    sweep = partial(sweep, "trainer.max_steps=4", rates="1e-3,1e37")
    assert [finished for finished, _ in results(sweep("trainer.stop_at=1"))] == [False, False]
    assert [finished for finished, _ in results(sweep())] == [True, False]


def test_a_run_starts_with_no_earlier_model_alive_although_that_diverged(sweep, monkeypatch, request):
    def watch(module):
        alive.append([model() is not None for model in models])
        models.append(weakref.ref(module.model))

    alive, models = [], []
    monkeypatch.setattr(LanguageModelModule, "on_train_start", watch)
    request.addfinalizer(gc.enable)
    gc.disable()  # a collection may come at any time, or never
    assert [finished for finished, _ in results(sweep(rates="1e37,1e-3"))] == [False, True]
    assert alive == [[], [False]]


def test_damaged_notes_are_refused(sweep):
    expected, notes = results(sweep()), Path("s/sweep.json")
    notes.write_text(notes.read_text().replace('"seed": 0', '"seed": 1'))
    assert "sweep.json is damaged" in sweep("seed=1").error
    assert results(sweep("--force")) == expected


@pytest.mark.parametrize("call", [30, *(pytest.param(call, marks=pytest.mark.slow) for call in (1, 80))])
def test_a_killed_sweep_goes_on_to_the_results_of_a_whole_one(cli, quick, sweep, call):
    expected = results(sweep("run_dir=straight"))
    with Forked(
        killed_command, call, "train", "-m", *quick, "trainer.max_steps=2", "optim.lr=1e-3,3e-3", "run_dir=s"
    ) as process:
        process.communicate()
        assert process.returncode == -signal.SIGKILL
    assert not Path("s/loss_curves.png").exists()
    assert results(sweep()) == expected
