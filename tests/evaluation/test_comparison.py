from pathlib import Path

import pytest
import torch

import longctx
from tests.helpers import prose
from tests.tuning import base_model

SCORE = ["eval", "perplexity", "--data", "book.txt", "--window", 50, "--json"]


@pytest.fixture(autouse=True)
def _book():
    Path("book.txt").write_text(prose(200))


def test_loss_by_position_is_the_mean_at_each_amount_of_context(cli):
    folder = base_model()
    result = cli(*SCORE, "--checkpoint", folder, "--max-tokens", 151, "--by-position").json
    ids = torch.tensor(longctx.load_tokenizer(folder).encode(prose(200))[:151])
    losses = longctx.load(folder).token_losses(ids[:-1].view(3, 50), ids[1:].view(3, 50)).detach()
    assert result["by_position"] == [
        {
            "least_context": a + 1,
            "most_context": b,
            "loss": pytest.approx(losses[:, a:b].mean()),
            "scored_tokens": 3 * (b - a),
        }
        for a, b in ((0, 16), (16, 32), (32, 50))
    ]
    assert Path("perplexity.png").read_bytes().startswith(b"\x89PNG")
    assert "--force" in cli(*SCORE, "--checkpoint", folder, "--plot", "perplexity.png").error

    sliding = cli(*SCORE, "--checkpoint", folder, "--max-tokens", 151, "--stride", 10, "--plot", "plot.svg").json
    assert [stretch["scored_tokens"] for stretch in sliding["by_position"]] == [16, 16, 118]
    assert "<svg" in Path("plot.svg").read_text()


def test_several_models_give_one_table_and_one_plot(cli):
    names = [base_model(variant, f"${variant}_$") for variant in ("yoco", "gpt2", "beacon")]
    result = cli(*SCORE, *(part for name in names for part in ("--checkpoint", name))).json
    for name, entry in zip(names, result["models"], strict=True):
        alone, plan = (
            cli(*SCORE, "--checkpoint", name).json,
            ["plan", "--context", 50, "trainer.precision=fp32", "--json"],
        )
        assert (entry["model"], entry["bits_per_byte"], alone["by_position"]) == (name, alone["bits_per_byte"], None)
        assert entry["cache_bytes"] == cli(*plan, "--checkpoint", name).json["cache_bytes_at_context"]
    assert Path(result["plot"]).is_file()


def test_adapting_beacons_do_not_count_padding_as_text(cli):
    folder = base_model(
        "beacon", beacon={"window": 8, "ratio": [2, 4], "ratio_mix": "adapt-0"}, max_position_embeddings=20
    )
    scores = [
        cli(*SCORE, "--checkpoint", folder, "--max-tokens", 70, "--batch-size", size).json["loss"] for size in (1, 2)
    ]
    assert scores[0] == pytest.approx(scores[1], rel=1e-6)
