"""What published configs mean by their length."""

import json
from pathlib import Path

import pytest

import longctx
from longctx.checkpoints.huggingface import read_hf_config
from longctx.checkpoints.migrations import identity_v1
from longctx.models.llama.architectures.rope_fields import ORIGINAL_LENGTH
from tests.helpers import saved, tiny_model

_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}
_LLAMA_3 = {"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 8192}
_LONGROPE = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}


def linear(factor):
    return {"rope_type": "linear", "factor": factor}


PUBLISHED = {
    "Gemma 3 4B": ("gemma3_text", 131_072, linear(8.0), 131_072),
    "Gemma 3 1B": ("gemma3_text", 32_768, None, 32_768),
    "DeepSeek Coder": ("llama", 16_384, linear(4.0), 16_384),
    "LLaMA-2-7B-32K": ("llama", 32_768, linear(8.0), 32_768),
    "Vicuna 16k": ("llama", 4096, linear(4.0), 16_384),
    "Llama 3.2": ("llama", 131_072, _LLAMA_3, 131_072),
    "Qwen2.5 with YaRN": ("qwen2", 32_768, _YARN, 131_072),
    "Qwen3 with YaRN": ("qwen3", 40_960, _YARN, 131_072),
    "DeepSeek-R1 on Qwen3": ("qwen3", 131_072, _YARN, 131_072),
    "SmolLM3": ("smollm3", 65_536, None, 65_536),
    "SmolLM3 with YaRN": ("smollm3", 131_072, _YARN | {"factor": 2.0, ORIGINAL_LENGTH: 65_536}, 131_072),
    "Mistral": ("mistral", 32_768, None, 32_768),
    "Granite": ("granite", 131_072, None, 131_072),
    "OPT": ("opt", 2048, None, 2048),
    "Phi-3 128k": ("phi3", 131_072, _LONGROPE, 131_072),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_has_the_context_that_its_card_gives(name):
    model_type, stated, scaling, context = PUBLISHED[name]
    source = {"model_type": model_type, "max_position_embeddings": stated, "rope_scaling": scaling}
    Path("config.json").write_text(json.dumps(source | {"num_hidden_layers": 2}))
    config, form, _ = read_hf_config(Path())
    assert config.trained_length == context
    assert config.replace(**form.read_config(form.write_config(config))).trained_length == context
    if scaling and scaling.get("rope_type") == "linear":
        assert config.replace(rope_factor=2 * config.rope_factor).trained_length == 2 * context
        assert config.replace(**config.after_training_at(3 * context)).trained_length == 3 * context


def test_a_multimodal_gemma_3_states_no_length_and_has_the_same():
    text = {"model_type": "gemma3_text", "num_hidden_layers": 2, "rope_scaling": linear(8.0)}
    Path("config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    assert read_hf_config(Path())[0].trained_length == 131_072


@pytest.mark.parametrize("variant", ["llama", "gemma3"])
def test_a_factor_that_the_user_adds_extends_the_length_and_survives_an_export(cli, variant):
    saved(tiny_model(variant, max_position_embeddings=8192), "native")
    assert cli("convert", "native-to-hf", "native", "hf", "model.rope_method=linear", "model.rope_factor=2").status == 0
    assert longctx.load("hf").config.trained_length == 16_384


def test_a_gemma_3_that_a_release_stored_gets_its_length_and_keeps_its_caches():
    rope = {"max_position_embeddings": 131_072, "rope_method": "linear", "rope_factor": 8}
    model = tiny_model("gemma3", hf_model_type="gemma3_text", **rope)
    header = json.loads((path := saved(model, "native") / "config.json").read_text())
    del header["model"]["rope_included_factor"]
    path.write_text(json.dumps(header))
    opened = longctx.load("native")
    assert opened.config.trained_length == 131_072
    assert identity_v1(opened) == identity_v1(model)
