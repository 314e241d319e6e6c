import pytest
import torch

from longctx.checkpoints.untrained import untrained
from longctx.errors import ConfigError
from tests.helpers import random_ids, tiny_config, tiny_model


def test_the_fairseq_variant():
    weights = untrained(tiny_config("fairseq"), seed=0).weights
    positions, words = weights["embed_positions.weight"].read(), weights["embed_tokens.weight"].read()
    assert (~positions.any(1)).nonzero().tolist() == [[0]]
    assert (~words.any(1)).nonzero().tolist() == [[1]]

    model, ids = tiny_model("fairseq"), random_ids(1, 5)
    assert model.final_layer_norm.eps == 1e-6
    model.loss(ids, ids)[0].backward()
    assert model.embed_positions.weight.grad.any(1).nonzero().flatten().tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("only", ["dropout", "attention_dropout"])
def test_dropout_acts_in_training_only(only):
    model, ids = tiny_model("gpt2", **{"dropout": 0, "attention_dropout": 0, only: 0.1}), random_ids(1, 20)
    assert model(ids).equal(model(ids))
    assert not model.train()(ids).equal(model(ids))


def test_a_prompt_beyond_the_position_table_is_refused_before_any_work():
    model = tiny_model("gpt2", max_position_embeddings=16)
    assert model.generate(random_ids(1, 10), max_new_tokens=7).shape == (1, 7)
    with pytest.raises(ConfigError, match=r"10 tokens of prompt and 8 new .* 16 positions.*max_position_embeddings"):
        model.generate(random_ids(1, 10), max_new_tokens=8)
    with pytest.raises(ConfigError, match=r"17 tokens .* 16 positions"):
        model(random_ids(1, 17))


@pytest.mark.parametrize(("setting", "dtype"), [(True, torch.float32), (False, torch.bfloat16)])
def test_the_residual_stream_can_stay_in_fp32(setting, dtype):
    model, seen = tiny_model("gpt2", compute_dtype="bf16", residual_in_fp32=setting), []
    model.layers[-1].register_forward_hook(lambda *call: seen.append(call[-1].dtype))
    assert model(random_ids(1, 5)).dtype == torch.bfloat16
    assert seen == [dtype]
