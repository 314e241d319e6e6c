import pytest
import torch

from longctx.config.schema import OptimConfig
from longctx.errors import ConfigError
from longctx.lit_modules.muon import Muon, orthogonalize
from longctx.lit_modules.optimization import hidden_matrices, learning_rate
from tests.helpers import tiny_model
from tests.training.test_train import assert_same_run


def change_after_steps(new_optimizer, shape):
    torch.manual_seed(0)
    parameter = torch.nn.Parameter(torch.randn(shape))
    start, optimizer = parameter.detach().clone(), new_optimizer([parameter])
    for _ in range(4):
        parameter.grad = torch.randn(shape)
        optimizer.step()
    return parameter.detach() - start


@pytest.mark.parametrize("shape", [(33, 70), (70, 33)])
def test_muon_matches_pytorchs(shape):
    settings = {"lr": 0.01, "weight_decay": 0.1, "momentum": 0.8}
    ours = change_after_steps(lambda each: Muon([{"params": each, "muon": True}], **settings), shape)
    theirs = change_after_steps(lambda each: torch.optim.Muon(each, **settings, adjust_lr_fn="match_rms_adamw"), shape)
    assert (ours - theirs).norm() < 0.02 * theirs.norm()  # PyTorch's iterates in bf16


def test_the_other_groups_get_adamw_exactly():
    settings = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}
    ours = change_after_steps(lambda each: Muon(each, **settings), (5, 7))
    assert ours.equal(change_after_steps(lambda each: torch.optim.AdamW(each, **settings, fused=True), (5, 7)))


@pytest.mark.parametrize("scale", [1e-6, 1e4])
def test_orthogonalizing_keeps_the_singular_vectors_and_levels_the_values(scale):
    u, _, vh = torch.linalg.svd(matrix := scale * torch.randn(90, 40, dtype=torch.float64), full_matrices=False)
    values = u.T @ orthogonalize(matrix) @ vh.T
    torch.testing.assert_close(values, values.diag().diag())
    assert 0.65 < values.diag().min() < values.diag().max() < 1.25
    assert not orthogonalize(0 * matrix).any()


def test_muon_leaves_embeddings_the_head_and_gates_alone():
    model = tiny_model("yoco", dim=64)
    matrices = hidden_matrices(model)
    others = {name.split(".")[-2] for name, each in model.named_parameters() if each.ndim > 1 and each not in matrices}
    assert others == {"embed_tokens", "output_projection", "gt_proj"}


def test_wsd_warms_up_holds_and_decays():
    config = OptimConfig(lr=1, schedule="wsd", warmup_steps=2, decay_share=0.4, final_lr_ratio=0.2)
    rates = [learning_rate(config, step, 12) for step in range(14)]
    assert rates == pytest.approx([0.5, *[1] * 8, 0.8, 0.6, 0.4, 0.2, 0.2])


@pytest.mark.parametrize(("setting", "needed"), [("momentum", "optim.name=muon"), ("decay_share", "schedule=wsd")])
def test_a_setting_that_would_do_nothing_is_refused(setting, needed):
    with pytest.raises(ConfigError, match=needed):
        OptimConfig.parse({setting: 0.5})


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_muon_run_resumes_exactly_and_may_be_extended_before_it_decays(cli, quick, precision):
    train = ["train", *quick, "optim=muon", f"trainer.precision={precision}"]
    assert cli(*train, "run_dir=whole", "trainer.max_steps=8").status == 0
    assert cli(*train, "run_dir=cut", "trainer.stop_at=3").status == 0
    assert cli("train", "--resume", "cut", "trainer.max_steps=8").status == 0
    assert_same_run("whole", "cut")
