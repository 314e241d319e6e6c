import json
from pathlib import Path

import pytest
import yaml

from longctx.config.compose import compose
from longctx.config.overrides import parse_overrides
from longctx.config.presets import GROUPS, presets
from longctx.config.yaml_file import read_yaml
from longctx.errors import ConfigError
from longctx.tasks import task_for


def composed(*arguments, file=None):
    return compose(parse_overrides(arguments), file and read_yaml(file))


@pytest.mark.parametrize("choice", [f"{group}={name}" for group in GROUPS for name in presets(group)])
def test_every_preset_composes_without_a_download(choice):
    assert task_for(composed(choice, "model.vocab_size=64")).planned_config().vocab == 64


def test_a_model_brings_its_recipe_and_the_user_wins_over_it():
    recipe = composed("model=yoco_3b")
    assert (recipe.tokenizer.path, recipe.data.seq_len, recipe.trainer.precision) == ("cl100k_base", 2048, "bf16")
    assert (recipe.optim.lr, recipe.optim.eps, recipe.optim.clip_norm, recipe.optim.schedule) == (
        1.5e-4,
        1e-6,
        2,
        "polynomial",
    )
    changed = composed("optim.lr=1e-3", "tokenizer=bytes", "model=yoco_3b", "+optim.betas=[0.8,0.9]")
    assert (changed.optim.lr, changed.optim.betas, changed.tokenizer.path) == (1e-3, (0.8, 0.9), "bytes")


@pytest.mark.parametrize("path", ["my bücher/*.txt", "${x}", "[red]/a=b,c", "007", "true", "C:\\data"])
def test_a_path_arrives_as_typed(path):
    assert composed(f"data.path={path}").data.path == [path]


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        ("model=yoko_tiny", "Did you mean model=yoco_tiny?"),
        ("data.seqlen=9", "Did you mean data.seq_len?"),
        ("model.rope_teta=9", "Did you mean model.rope_theta?"),
        ("trainr.max_steps=9", "Did you mean trainer.max_steps?"),
        ("trainer.lr=9", "Did you mean optim.lr?"),
        ("modle=gpt2", "Did you mean model?"),
        ("data.seq_len=0", "data.seq_len=0 is not valid: input should be greater than 0"),
        ("optim.lr=nan", "finite"),
        ("optim.schedule=cos", "'cosine', 'polynomial'"),
        ("yoco_tiny", "Write key=value"),
    ],
)
def test_a_mistake_gets_the_way_out(mistake, advice):
    with pytest.raises(ConfigError) as error:
        task_for(composed(mistake)).planned_config()
    assert advice in str(error.value)


def test_a_file_sits_between_presets_and_overrides():
    Path("mine.yaml").write_text("model: gpt2_tiny\r\noptim:\r\n  lr: 1e-2\r\nseed: 4\r\n", encoding="utf-16")
    experiment = composed("seed=5", file=Path("mine.yaml"))
    assert (experiment.model["family"], experiment.optim.lr, experiment.seed) == ("gpt", 0.01, 5)
    Path("whole.yaml").write_text(yaml.safe_dump(experiment.to_dict()))
    assert composed(file=Path("whole.yaml")) == experiment


CLEAN = "model: gpt2_tiny\nseed: 10\nrun_dir: '1.10'\ndata:\n  path: ['${x}/bücher']\n  chat_template: 'no'\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n\r\n").rstrip().encode("utf-16"),
        CLEAN.replace("seed", "Seed").replace("data", "DATA").encode(),
        CLEAN.replace("10\nrun_dir: '1.10'", "010\nrun_dir: 1.10").replace("'no'", "no").encode(),
        CLEAN.replace("chat_template: 'no'", "<<: {chat_template: 'no', path: other}").encode(),
        json.dumps(yaml.safe_load(CLEAN)).encode(),
    ],
    ids=["BOM", "UTF-16", "case", "unquoted", "merge", "JSON"],
)
def test_a_file_as_people_save_it(content):
    Path("my é.YML").write_bytes(content)
    expected = composed("model=gpt2_tiny", "seed=10", "run_dir=1.10", "data.path=${x}/bücher", "data.chat_template=no")
    assert composed(file=Path("my é.YML")) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\n\toptim: 2\n", "mine.yaml:2: not valid YAML"),
        ("seed: 1\nSeed: 2\n", "mine.yaml:2: not valid YAML (seed is given twice"),
        ("seed: 1\noptim:\n  lr: 0,001\n", "mine.yaml:3: optim.lr=0,001 is not valid"),
        ("seed: 1\nmodel:\n  dimm: 8\n", "mine.yaml:3: Unknown setting model.dimm"),
        ("seed: 1\nmodel: yoko\n", "mine.yaml:2: Unknown preset"),
        ("seed: &a [*a]\n", "mine.yaml:1: not valid YAML (over 20 levels"),
        ("seed: " + "[" * 5000, "over 20 levels"),
        ("a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 99}]\n" for n in range(9)), "100,000 values"),
    ],
    ids=range(8),
)
def test_a_bad_file_gets_its_line(cli, text, message):
    Path("mine.yaml").write_text(text)
    assert message in cli("plan", "--config", "mine.yaml").error


def test_a_preset_on_the_command_line_wins_over_the_file():
    Path("mine.yaml").write_text(yaml.safe_dump(composed("model=gpt2_tiny", "seed=3").to_dict()))
    experiment = composed("optim=yoco", "model=llama_tiny", file=Path("mine.yaml"))
    assert (experiment.optim.lr, experiment.model["family"], experiment.seed) == (1.5e-4, "llama", 3)


def test_a_checkpoint_does_not_get_the_tiny_models_learning_rate():
    assert (composed().optim.lr, composed("checkpoint=any").optim.lr) == (3e-3, 3e-4)


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("data: {seq_len: 16}\ndata.seq_len: 8", [], "mine.yaml:2: data.seq_len is given twice"),
        ("data:\n  # seq_len: 16", ["logger.args.name=a"], "does nothing without a logger"),
        ("checkpoint: model", ["tokenizer.vocab_size=999"], "does nothing with checkpoint="),
    ],
)
def test_a_setting_that_would_be_dropped_is_refused(cli, tmp_path, text, overrides, message):
    (tmp_path / "mine.yaml").write_text(text)
    assert message in cli("train", "--config", "mine.yaml", *overrides).error
