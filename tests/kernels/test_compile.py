"""Layers under `torch.compile`. The backend traces and differentiates as Inductor does, and generates no code."""

from importlib import import_module

import pytest
import torch

from longctx.kernels.checks import Inputs, error
from longctx.kernels.ops import retention_op
from tests.helpers import assert_close, random_ids, tiny_model
from tests.kernels import flash_double


def compile_layers(model, **options):
    """Compile each layer with no break allowed, and give the list that collects the operations in their graphs."""
    torch.compiler.reset()
    operations = []

    def backend(graph, inputs):
        operations.extend(str(node.target) for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    for layer in model.layers_in_order():
        layer.compile(backend=backend, fullgraph=True, **options)
    return operations


def loss_and_gradients(model, ids, **masks):
    total, _ = model.loss(ids, ids.roll(-1), **masks)
    return total, *torch.autograd.grad(total, list(model.parameters()), materialize_grads=True)


@pytest.mark.parametrize(
    ("variant", "settings"),
    [(variant, {}) for variant in ("yoco", "yoco_window", "gpt2", "opt_350m", "llama")]
    + [("llama", {"beacon": {"window": 32, "ratio": 4}})],
)
def test_a_layer_is_one_graph_with_the_same_gradients(variant, settings, undecided):
    ids, (model, eager) = random_ids(2, 70), (tiny_model(variant, n_layers=2, **settings) for _ in range(2))
    operations = compile_layers(model)
    assert_close(loss_and_gradients(model, ids), loss_and_gradients(eager, ids))
    assert ("longctx.gated_retention.default" in operations) == (variant == "yoco")


@pytest.mark.slow
def test_padded_documents_of_changing_length_under_activation_checkpointing():
    model, eager = tiny_model("yoco", n_layers=2, activation_checkpointing=True), tiny_model("yoco", n_layers=2)
    compile_layers(model, dynamic=True)
    for length in (70, 90):
        ids, places = random_ids(2, length), torch.arange(length)
        masks = {"attention_mask": places >= torch.tensor([[0], [9]]), "document_ids": (places // 50).expand(2, -1)}
        assert_close(loss_and_gradients(model, ids, **masks), loss_and_gradients(eager, ids, **masks))


def test_the_operator_declares_what_it_does():
    inputs = [x.requires_grad_() for x in Inputs(torch.device("cpu"), torch.float32).retention(2, 70, 3, (8, 6))]
    torch.library.opcheck(retention_op, (*inputs, False, None))


@pytest.mark.parametrize("backend", ["auto", "flash"])
def test_the_attention_calls_of_a_gpu_do_not_break_the_graph(backend, flash_calls, monkeypatch):
    module = import_module("longctx.kernels.attention")
    monkeypatch.setattr(module, "_sdpa", module._gpu_sdpa)
    monkeypatch.setattr(flash_double, "_check", lambda *_, **__: None)  # the double itself has to be traced
    settings = {"n_layers": 1, "backend": backend, "compute_dtype": "fp16" if backend == "flash" else "fp32"}
    ids, model, eager = random_ids(2, 20), tiny_model("mistral", **settings), tiny_model("mistral", **settings)
    compile_layers(model)
    assert max(map(error, loss_and_gradients(model, ids), loss_and_gradients(eager, ids))) < 1e-2
