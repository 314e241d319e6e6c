"""Training, and what comes before it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from longctx.commands.group import group
from longctx.commands.options import ConfigFile, Force, Json, Model, Overrides
from longctx.display.console import is_rank_zero
from longctx.display.results import show_result
from longctx.errors import ConfigError
from longctx.files import check_result_file, check_writable
from longctx.files.replacing import PLOT

if TYPE_CHECKING:
    from longctx.config.schema import Experiment
    from longctx.training.run_comparison import RunComparison
    from longctx.training.train import Trained

app = group()


@app.command()
def train(
    overrides: Overrides = None,
    resume: Annotated[Path | None, Option(metavar="RUN", help="Go on with this run.")] = None,
    multirun: Annotated[bool, Option("--multirun", "-m", help="Make a run for each value of key=a,b,c.")] = False,
    config: ConfigFile = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Train a model. With no argument: a small YOCO, on Python's own library.

    Example: longctx train model=gpt2_tiny data.path=books/ trainer.max_steps=1000

    Example: longctx train task=lora checkpoint=HuggingFaceTB/SmolLM2-135M-Instruct data.path=chats.jsonl

    Example: longctx train --multirun optim.lr=1e-3,3e-3
    """
    if resume is not None and (config is not None or force):
        raise ConfigError("--resume goes on with the run's own config.yaml. Drop --config and --force.")
    if resume is not None and multirun:
        raise ConfigError("A sweep goes on when the same command is run again. Drop --resume.")
    result: Trained | RunComparison
    if multirun:
        result = _sweep(overrides or [], config, force)
    elif resume is not None:
        from longctx.config.overrides import parse_overrides
        from longctx.training.train import resume as resume_run

        result = resume_run(resume, parse_overrides(overrides or []))
    else:
        with _composed(overrides, config, trains=True) as experiment:
            from longctx.evaluation.generation import Evaluation
            from longctx.tasks import task_for
            from longctx.training.train import train

            if (task := task_for(experiment)).only_evaluates:
                show_result(Evaluation.of(task, force=force).run(), as_json=json)
                return
            if force and config and experiment.run_dir and config.name != "config.yaml":  # a run's own is written anew
                check_writable(Path(experiment.run_dir), force=True, inputs=[config])
            result = train(experiment, force=force)
    show_result(result, as_json=json)
    if result.stopped_by_signal and is_rank_zero():  # the launcher would take the others' status for a crash
        raise typer.Exit(128 + result.stopped_by_signal)


@app.command()
def runs(
    paths: Annotated[list[Path] | None, typer.Argument(metavar="[RUN]...", help="Default: all under runs/.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Default: loss_curves.png beside the runs.")] = None,
    force: Force = False,
) -> object:
    """Compare runs: the settings that differ, their results, and their loss curves.

    Example: longctx runs runs/first runs/second
    """
    from longctx.training.run_comparison import compare_runs, default_plot, find_runs

    found = find_runs(paths or [])
    if plot is not None:
        check_result_file(plot, PLOT, force=force)
    return compare_runs(found, plot or default_plot(found))


@app.command()
def prepare(overrides: Overrides = None, config: ConfigFile = None) -> object:
    """Fill the token cache ahead of a large run.

    Example: longctx prepare data.path='corpus/*.jsonl.gz' tokenizer=gpt2
    """
    with _composed(overrides, config) as experiment:
        from longctx.training.prepare import prepare

        return prepare(experiment)


@app.command()
def plan(
    overrides: Overrides = None,
    checkpoint: Model = None,
    context: Annotated[int | None, Option(min=1, help="Tokens in the cache. Default: data.seq_len.")] = None,
    requests: Annotated[int, Option(min=1, help="Prompts of --context tokens that a server answers at once.")] = 1,
    device_memory: Annotated[
        str | None, Option(metavar="SIZE", help="Find the smallest layout for devices of this size, such as 80GB.")
    ] = None,
    config: ConfigFile = None,
) -> object:
    """Work out parameters, FLOPs, cache size, and the memory to train, serve and compress, allocating nothing.

    Example: longctx plan model=yoco_3b --context 1000000
    """
    from longctx.config.compose import settings_file
    from longctx.planning.report import plan

    with settings_file(config, overrides or []) as file:
        return plan(overrides or [], checkpoint, context, file, device_memory, requests)


@app.command()
def init(
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write.")],
    overrides: Overrides = None,
    config: ConfigFile = None,
    force: Force = False,
) -> object:
    """Write an untrained checkpoint of a preset.

    Example: longctx init --out untrained model=yoco_bench
    """
    with _composed(overrides, config) as experiment:
        from longctx.training.prepare import initialize

        return initialize(experiment, out, config, force=force)


def _sweep(overrides: list[str], config: Path | None, force: bool) -> "RunComparison":
    from longctx.config.sweep import expand_sweep
    from longctx.training.sweep import run_sweep

    experiments = {}
    for name, arguments in expand_sweep(overrides).items():
        with _composed(arguments, config, trains=True) as experiment:
            experiments[name] = experiment
    # A sweep that is run again with another trainer.stop_at, say, is still the same sweep.
    identity = [each for each in overrides if not each.startswith("trainer.") or "," in each] + [str(config)]
    return run_sweep(experiments, identity, force=force)


@contextmanager
def _composed(overrides: list[str] | None, path: Path | None, *, trains: bool = False) -> Iterator["Experiment"]:
    from longctx.config.compose import compose, settings_file
    from longctx.config.overrides import parse_overrides

    with settings_file(path, overrides or []) as file:
        experiment = compose(parsed := parse_overrides(overrides or []), file)
        if trains and file and file.is_in_a_run:
            from longctx.training.own_classes import check_reused_classes

            check_reused_classes(file.path, experiment, parsed)
        yield experiment
