"""Models with an adapter kept apart, in four bits, or spread over devices."""

from dataclasses import replace

import pytest
import torch
import transformers
from torch.nn.attention.bias import CausalBias
from torch.overrides import TorchFunctionMode

import longctx
from longctx.checkpoints.weights import LazyTensor
from longctx.config.schema import Experiment
from longctx.loading import build
from longctx.loading.sources import open_with
from longctx.models.device_map import CPU, follow_layers, spread
from longctx.models.quantization import NF4
from longctx.models.quantization.nf4 import NF4Linear
from longctx.tasks import task_for
from tests.helpers import assert_close, random_ids, saved, tiny_model

FOUR_BIT = "model.load_in_4_bit=true"
GPUS = [torch.device("cuda", index) for index in range(2)]


def adapted(checkpoint, **lora):
    new = task_for(Experiment(model={}, task={"name": "lora", "lora": {"rank": 3, **lora}})).with_adapter(checkpoint)
    trained = {
        name: f._replace(b=LazyTensor.of(0.1 * torch.randn(f.b.shape))) for name, f in new.adapter.factors.items()
    }
    return replace(new, adapter=replace(new.adapter, factors=trained))


@pytest.mark.parametrize("form", ["adapter", "four bits", "both", "adapter on bf16"])
@pytest.mark.parametrize("variant", ["llama", "qwen2", "yoco", "gpt2", "opt_350m"])
@torch.no_grad()
def test_decoding_equals_the_full_forward_pass(variant, form):
    plain, ids = tiny_model(variant), random_ids(2, 19)
    overrides = {"adapter": [], "adapter on bf16": ["model.dtype=bf16"]}.get(form, [FOUR_BIT])
    checkpoint = open_with(saved(plain, "base"), overrides)
    if form != "four bits":  # with the default targets, fused MLP blocks stand between wrapped attention
        checkpoint = adapted(checkpoint, targets=["all-linear"] if form == "both" else None)
    model = build(checkpoint, CPU)
    whole, cache = model(ids), model.new_cache(19)
    assert (whole - plain(ids)).abs().max() > 0.05
    steps = [
        model.prefill(ids[:, :9], cache=cache),
        *(model(token, cache=cache)[:, 0] for token in ids[:, 9:].split(1, 1)),
    ]
    assert_close(torch.stack(steps, 1), whole[:, 8:])
    if form != "adapter on bf16" and checkpoint.adapter:
        assert_close(build(checkpoint.merged(), CPU)(ids), whole)


def test_four_bits_are_those_of_transformers_with_bitsandbytes(cli):
    model = tiny_model("qwen2", dim=128, hidden_dim=192)  # on AVX-512, theirs is right only for multiples of 64
    assert cli("convert", "native-to-hf", saved(model, "base"), "hf").status == 0
    four_bit = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained("hf", quantization_config=four_bit, device_map="cpu")
    ours, ids = longctx.load("hf", [FOUR_BIT]), random_ids(1, 9)
    assert_close(ours(ids), theirs.train()(ids).logits)  # in eval mode, theirs may turn to bf16
    codes = ours.model.layers[0].self_attn.q_proj.codes
    assert codes.nbytes == 128 * 128 // 2 < NF4().nbytes((128, 128)) < 1.04 * codes.nbytes


@pytest.mark.parametrize("width", [16, 33, 64, 70, 96, 1376])
@torch.compiler.set_stance("force_eager")  # for an odd size, bitsandbytes would take many seconds to compile C++
def test_four_bits_keep_each_blocks_scale_where_blocks_span_rows(width):
    # Each block is constant, so its codes are exact, and only the scales are rounded.
    weight = (1.0 + torch.arange(9 * width) // 64 % 3).view(9, width)
    packed = NF4Linear(torch.nn.Linear(width, 9, bias=False))
    packed.fill(weight)
    out = packed(x := torch.eye(width, requires_grad=True))
    (gradient,) = torch.autograd.grad(out[:9], x, torch.eye(9))
    for found in (NF4().round_trip(weight), packed.dequantize(), out.T, gradient[:9]):
        torch.testing.assert_close(found, weight, atol=0.05, rtol=0)


@pytest.mark.parametrize("width", [70, 128])
def test_gradients_pass_through_four_bits(width):
    linear, x = torch.nn.Linear(width, 33), torch.randn(5, width, requires_grad=True)
    packed = NF4Linear(linear)
    packed.fill(linear.weight.detach())
    expected = torch.nn.functional.linear(x, NF4().round_trip(linear.weight.detach()), linear.bias)
    assert_close(*(torch.autograd.grad(out.square().sum(), [x, linear.bias]) for out in (packed(x), expected)))


@pytest.mark.parametrize(
    ("free", "expected"),
    [
        ([], [0, 0, 10]),
        ([5000], [10, 0, 0]),
        ([5000, 5000], [5, 5, 0]),
        ([2750, 10_000], [2, 8, 0]),  # the first also holds the embedding
        ([600, 500], [2, 4, 4]),
    ],
)
def test_layers_go_to_the_gpus_by_their_room_and_then_to_the_cpu(free, expected):
    devices = spread([100] * 10, 200, dict(zip(GPUS, free, strict=False)))
    assert devices == [device for device, count in zip([*GPUS, CPU], expected, strict=True) for _ in range(count)]


class _OneDeviceAtATime(TorchFunctionMode):
    """The meta device stands in for a second GPU. What comes back from it is zeros."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.to and args[0].is_meta and CPU in args[1:2]:
            return torch.zeros_like(args[0], device=CPU)
        # A causal bias holds no values: SDPA builds its mask on the queries' device.
        tensors = [each for each in args if isinstance(each, torch.Tensor) and not isinstance(each, CausalBias)]
        devices = {each.device for each in tensors if each.ndim}
        assert len(devices) < 2 or function is torch.Tensor.to, function
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("variant", ["llama", "yoco_window", "gpt2", "beacon", "beacon_append"])
def test_all_that_a_layer_reads_follows_it_to_its_device(variant, monkeypatch):
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)  # which knows no meta device
    model, meta = tiny_model(variant), torch.device("meta")
    others = model.layers_in_order()[1:]
    follow_layers(model, [CPU, *(meta for layer in others if layer.to(meta))], CPU)
    cache, mask = model.new_cache(), torch.arange(30) >= torch.tensor([[0], [1]])
    with _OneDeviceAtATime():
        model.prefill(random_ids(2, 30), mask, cache=cache)
        assert model(random_ids(2, 1), cache=cache).is_cpu
    assert [layer.pages[0].table.slabs[0].device for layer in cache.sequences[0].layers[:2]] == [CPU, meta]


def test_a_list_inside_a_layer_keeps_its_output_on_that_layers_device():
    model, meta = tiny_model("llama"), torch.device("meta")
    model.model.layers[1].mlp.steps = steps = torch.nn.ModuleList([torch.nn.Identity()])
    follow_layers(model, [CPU, meta], CPU)
    assert steps[0](torch.empty(1, device=meta)).is_meta
