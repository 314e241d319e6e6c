"""The plan for a GPU, against the bytes of the tensors that a step holds on the simulated one."""

import pytest
import torch

from longctx.checkpoints.untrained import untrained
from longctx.config.compose import compose
from longctx.config.overrides import parse_overrides
from longctx.loading import build
from longctx.planning.memory import memory_of
from longctx.planning.report import plan
from longctx.tasks import task_for
from tests.helpers import saved, tiny_model
from tests.simulated_gpu import GPU, on_simulated_gpu, record

SIZES = ["data.seq_len=256", "data.micro_batch_size=2", "trainer.precision=bf16"]
CASES = {
    "dropout": ["model=gpt2_tiny", "model.dim=64", "model.n_layers=6", "model.vocab_size=96"],
    "the loss": ["model=llama_tiny", "model.dim=32", "model.n_layers=1", "model.vocab_size=3000"],
    "checkpointed LoRA": ["task=lora", "checkpoint=base", "model.activation_checkpointing=true", "task.lora.rank=4"],
}


def planned_over_held(overrides):
    experiment = compose(parse_overrides([*SIZES, *overrides]))
    task = task_for(experiment)
    start = task.with_adapter(task.starting_point()) if task.adapter else untrained(task.planned_config(), 0)
    model = build(start.with_settings({"compute_dtype": "fp32"}), GPU).train()
    state = []
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.grad, *moments = (torch.zeros_like(parameter) for _ in range(3))
        state += moments
    ids = torch.zeros(2, 256, dtype=torch.long).to(GPU)
    with torch.autocast("cuda", torch.bfloat16):
        loss = model.loss(ids, ids)[0]
    loss.backward()
    planned = memory_of(experiment, GPU)
    return (sum(planned.values()) - planned["runtime"]) / record.peak_bytes


@pytest.mark.parametrize("case", CASES)
def test_the_plan_covers_a_step_without_much_to_spare(case):
    saved(tiny_model("llama", dim=64, n_layers=6, vocab_size=1000), "base")
    assert 0.95 < on_simulated_gpu(planned_over_held, CASES[case]) < 1.3


def test_gpt2_xl_keeps_attention_weights_on_a_cpu_alone():
    def planned(device, *more):
        sizes = ["model=gpt2_xl", "data.micro_batch_size=8", "trainer.precision=bf16"]
        return plan([*sizes, f"trainer.accelerator={device}", *more]).train_memory_bytes

    assert 53 * 2**30 < planned("cuda") < 62 * 2**30  # its tensors peak at 53.2 GiB on the simulated device
    assert planned("cuda") == planned("cuda", "model.attention_dropout=0")
    scores = 48 * 8 * 25 * 1024**2 * 4  # layers, rows, heads, pairs of tokens, and fp32 even under autocast
    assert planned("cpu") - planned("cpu", "model.attention_dropout=0") > 3 * scores  # weights, mask and product
