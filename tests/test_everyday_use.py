"""A command does what was meant, or says that it does something else."""

import logging
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import longctx
from longctx.checkpoints.runs import Run
from longctx.data.source_files import Source
from longctx.files.hub import Hub
from longctx.models import lora
from tests.helpers import assert_close, prose, read_metrics, tiny_config
from tests.tuning import QUICK, base_model, chats, logits_of, read_lines, write_records

GENERATE = ["generate", "--max-new-tokens", 6, "--no-stop-at-eos"]


@pytest.fixture
def tune(cli):
    base_model()
    data = write_records("chats.jsonl", chats())
    return lambda *more: cli("train", *QUICK, "task=finetune", "checkpoint=base", f"data.path={data}", *more, "--json")


def advised(message):
    return shlex.split(message.split("`")[-2])[1:]


def test_the_advice_to_start_anew_keeps_the_runs_data(cli, quick, corpus_file, monkeypatch):
    started = cli("train", *quick, "trainer.stop_at=2", "run_dir=first")
    assert f"tokens of {corpus_file}" in started.err
    again = cli(*advised(cli("train", "--resume", "first", "optim.lr=1e-4").error), "optim.lr=1e-4", "--json").json
    old, new = Run(Path("first")).experiment(), Run(Path(again["run_dir"])).experiment()
    assert (new.data, new.optim.lr, again["step"]) == (old.data, 1e-4, 6)
    assert Path(new.checkpoint) == Run(Path("first")).checkpoint(2).absolute()

    monkeypatch.setattr("longctx.data.corpus.python_source", lambda _: Source("Python's library", (corpus_file,)))
    unnamed = cli("train", "checkpoint=first", "data.seq_len=16", "trainer.max_steps=1").err
    assert "no data.path, so first trains on Python's library" in unnamed
    assert ("tokens of Python's library" in unnamed, "--config first/config.yaml" in unnamed) == (True, True)


def test_a_run_that_goes_on_with_the_default_data_is_not_warned_of_it(cli, quick, corpus_file, monkeypatch):
    monkeypatch.setattr("longctx.data.corpus.python_source", lambda _: Source("Python's library", (corpus_file,)))
    assert cli("train", *quick, "data.path=null", "trainer.stop_at=1", "run_dir=first").status == 0
    again = ["train", "checkpoint=first", "data.seq_len=16", "trainer.max_steps=1"]
    same = cli(*again)
    assert (same.status, "no data.path" in same.err) == (0, False)
    Path("first/config.yaml").unlink()
    unknown = cli(*again)
    assert (unknown.status, "no data.path" in unknown.err, "--config" in unknown.err) == (0, True, False)


def test_a_warm_up_longer_than_the_run_is_named_with_its_fix(cli, quick):
    settings = [each for each in quick if "warmup" not in each]
    short = cli("train", *settings).err
    assert re.search(r"warmup_steps=50 is more than the 6 steps.*0\.00036 of its 0\.003.*optim\.warmup_steps=1", short)
    assert re.search(r"step 6/6 +loss [\d.]+ +lr 3\.60e-04", short)
    assert "Warning" not in cli("train", *settings, "optim.warmup_steps=1").err


def test_a_fine_tune_starts_with_its_validation_and_perplexity_says_what_it_scores(cli, tune):
    run = tune("run_dir=run", "eval.method=generation", "eval.max_new_tokens=2").json
    score = ["eval", "generation", "--method", "perplexity", "--data", "run/validation_records.jsonl", "--json"]
    assert run["val_loss_at_start"] == pytest.approx(cli(*score, "--checkpoint", "base").json["metrics"]["loss"], 1e-5)
    at_start = {name for record in read_metrics(Run(Path("run"))) if record["step"] == 0 for name in record}
    assert at_start >= {"val_loss", "val_perplexity", "val_f1"}

    result = cli("eval", "perplexity", "--checkpoint", "run", "--json").json
    assert "conversations, as plain text" in result["scored"]
    assert result["replies"]["loss"] == pytest.approx(run["val_loss"], 1e-5)
    assert result["replies"]["perplexity"] == pytest.approx(run["validation"]["perplexity"], 1e-4)
    both = cli("eval", "perplexity", "--checkpoint", "run", "--checkpoint", "base", "--json").json["models"]
    assert both[0]["replies_perplexity"] == result["replies"]["perplexity"] < both[1]["replies_perplexity"]
    Path("book.txt").write_text(prose(20))
    assert cli("eval", "perplexity", "--checkpoint", "run", "--data", "book.txt", "--json").json["replies"] is None

    shutil.rmtree("run/checkpoints")  # as if it had been killed before saving
    before = [(record["step"], record.get("val_loss")) for record in read_metrics(Run(Path("run")))]
    assert cli("train", "--resume", "run").status == 0
    assert [(record["step"], record.get("val_loss")) for record in read_metrics(Run(Path("run")))] == before


def test_a_run_becomes_a_checkpoint_that_needs_neither_it_nor_its_base(cli, tune):
    assert tune("task=lora", "run_dir=run").status == 0
    expected = logits_of(longctx.load("run"))
    assert "is no run" in cli("convert", "run-to-native", "base").error
    assert cli("convert", "run-to-native", "run", "model").status == 0
    for name in ("run", "base"):
        shutil.rmtree(name)
    assert_close(logits_of(longctx.load("model")), expected)
    assert longctx.load_tokenizer("model").chat_template


@pytest.mark.parametrize("mode", [[], ["--chat"]])
def test_every_prompt_is_continued_after_the_document(cli, mode):
    generate, document, questions = [*GENERATE, "--checkpoint", base_model(), *mode], prose(70), ["ing?", " A whale"]
    Path("book.txt").write_text(document)
    asking = ["--prompt", questions[0], "--prompt", questions[1]]

    def answers(*arguments):
        result = cli(*generate, *arguments, "--json").json
        return [(each["token_ids"], each["prompt_tokens"]) for each in result.get("results", [result])]

    assert answers(*asking) == [answers("--prompt", each)[0] for each in questions]
    expected = [answers("--prompt", document + each)[0] for each in questions]
    assert answers("--prompt-file", "book.txt", *asking) == expected
    assert answers("--prompt-file", "book.txt", "--save-cache", "book.cache", *asking) == expected
    assert answers("--cache", "book.cache", *asking) == expected
    texts = [cli(*generate, "--prompt", each).out for each in questions]
    assert cli(*generate, *asking).out == "\n\n---\n\n".join(texts)
    assert "keeps one text" in cli(*generate, *asking, "--save-cache", "other").error


def test_an_option_that_takes_one_value_says_that_it_drops_the_others(cli):
    outcome = cli("plan", "--context", 5, "--context", 9, "--json")
    assert (outcome.json["context"], "--context is given 2 times" in outcome.err) == (9, True)


def test_every_model_answers_and_other_held_out_data_is_named(cli, tune):
    for name, share in (("one", 0.2), ("two", 0.2), ("three", 0.3)):
        assert tune(f"run_dir={name}", f"data.val_fraction={share}", "trainer.max_steps=1", f"seed={len(name)}").json
    ask = ["eval", "generation", "--max-new-tokens", 3, "--json"]
    outcome = cli(*ask, "--checkpoint", "one", "--checkpoint", "three", "--result-dir", "both")
    assert "three held out other data" in outcome.err
    for name, row in zip(("one", "three"), outcome.json["models"], strict=True):
        alone = cli(
            *ask, "--checkpoint", name, "--data", "one/validation_records.jsonl", "--result-dir", f"{name}-"
        ).json
        assert (row["model"], row["f1"]) == (alone["model"], alone["metrics"]["f1"])
        assert read_lines(row["predictions"]) == read_lines(alone["predictions"])

    same, other = (
        cli("eval", "perplexity", "--checkpoint", "one", "--checkpoint", name, "--json") for name in ("two", "three")
    )
    assert ("held out other" in same.err, "three held out other data" in other.err) == (False, True)
    assert (same.json["plot"], other.json["plot"]) == ("perplexity.png", "perplexity-2.png")


def test_a_saved_cache_tells_its_size_and_finds_its_model(cli):
    saving = cli(
        *GENERATE, "--checkpoint", base_model(), "model.cache_dtype=int8", "--prompt", prose(60), "--save-cache", "c"
    )
    (tokens,) = longctx.load_cache(longctx.load("base", ["model.cache_dtype=int8"]), "c").lengths
    assert f"Saved c: {tokens} tokens, {Path('c').stat().st_size / 1024:.1f} KiB" in saving.err
    reopened = cli(*GENERATE, "--cache", "c")
    origin = f"{Path('base').absolute()} model.cache_dtype=int8"
    assert (reopened.out, f"Using {origin}, which filled c" in reopened.err) == (saving.out, True)
    assert (
        f"It was filled by {origin}" in cli(*GENERATE, "--cache", "c", "--checkpoint", base_model("yoco", "yoco")).error
    )


@pytest.mark.parametrize("arrived", [0, 5000])
def test_download_bars_show_only_if_something_is_downloaded(monkeypatch, capsys, arrived):
    def download(repo, tqdm_class, **_):
        with tqdm_class(total=2, desc="Fetching") as files, tqdm_class(unit="B", desc="Downloading") as data:
            data.update(arrived)
            data.set_description("Complete")
            files.update(2)
        return "folder"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    Hub().fetch("owner/name", ["config.json"])
    assert bool(capsys.readouterr().err.strip()) == bool(arrived)


@pytest.mark.parametrize(("quantization", "shown"), [("none", False), ("int4", False), ("nf4", True)])
def test_the_notices_of_bitsandbytes_are_for_its_format_alone(monkeypatch, quantization, shown):
    notices, logger = [], logging.getLogger("bitsandbytes.backends.cpu.ops")
    monkeypatch.setattr(logger, "handle", notices.append)
    monkeypatch.setattr(lora, "import_module", lambda _: logger.warning("Failed to load a kernel"))
    assert lora.import_peft(tiny_config("llama", quantization=quantization)) is sys.modules["peft"]
    assert bool(notices) == shown
    assert logger.isEnabledFor(logging.WARNING)


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("eval perplexity --data book.txt --batch-size {huge}", "--batch-size"),
        ("eval generation --data chats.jsonl --max-samples {huge}", "--max-samples"),
        ("eval generation --data chats.jsonl --seed {huge}", "--seed"),
        ("eval needle --length 300 --length {huge}", "--length"),
        ("eval needle --length {large}", "needs at least"),
        ("eval ruler --length {large}", "needs at least"),
        ("plan --context {huge}", "--context"),
        ("plan trainer.max_steps={huge}", "trainer.max_steps="),
        ("plan task.routers.batch_sizes=[1,{huge}]", "task.routers.batch_sizes="),
        ("generate --prompt a model.sliding_window={huge}", "model.sliding_window="),
    ],
)
def test_a_huge_count_is_refused(cli, command, named):
    assert named in cli(*command.format(huge=10**30, large=10**15).split(), "--checkpoint", base_model()).error
