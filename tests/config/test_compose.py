from pathlib import Path

import pytest
import yaml

from longctx.config.compose import compose, presets
from longctx.config.overrides import GROUPS, parse_overrides
from longctx.errors import ConfigError
from longctx.planning.sizes import planned_config


def composed(*arguments, file=None):
    return compose(parse_overrides(arguments), file)


@pytest.mark.parametrize("choice", [f"{group}={name}" for group in GROUPS for name in presets(group)])
def test_every_preset_composes_without_a_download(choice):
    assert planned_config(composed(choice, "model.vocab_size=64")).vocab == 64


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
        planned_config(composed(mistake))
    assert advice in str(error.value)


def test_a_file_sits_between_presets_and_overrides():
    Path("mine.yaml").write_text("model: gpt2_tiny\r\noptim:\r\n  lr: 1e-2\r\nseed: 4\r\n", encoding="utf-16")
    experiment = composed("seed=5", file=Path("mine.yaml"))
    assert (experiment.model["family"], experiment.optim.lr, experiment.seed) == ("gpt", 0.01, 5)
    Path("whole.yaml").write_text(yaml.safe_dump(experiment.to_dict()))
    assert composed(file=Path("whole.yaml")) == experiment


@pytest.mark.parametrize(
    ("text", "message"), [("seed: 1\n\toptim: 2\n", r"mine\.yaml:2"), ("seed: 1\nseed: 2\n", r"mine\.yaml:2.*seed")]
)
def test_a_bad_file_gets_its_line(text, message):
    Path("mine.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        composed(file=Path("mine.yaml"))


def test_a_preset_on_the_command_line_wins_over_the_file():
    Path("mine.yaml").write_text(yaml.safe_dump(composed("model=gpt2_tiny", "seed=3").to_dict()))
    experiment = composed("optim=yoco", "model=llama_tiny", file=Path("mine.yaml"))
    assert (experiment.optim.lr, experiment.model["family"], experiment.seed) == (1.5e-4, "llama", 3)


def test_a_checkpoint_does_not_get_the_tiny_models_learning_rate():
    assert (composed().optim.lr, composed("checkpoint=any").optim.lr) == (3e-3, 3e-4)
