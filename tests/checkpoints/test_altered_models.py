"""`longctx.save` gives back the model that it was given, or refuses it."""

from dataclasses import replace
from pathlib import Path

import pytest
from torch import nn

import longctx
from longctx.models.layers import GatedMlp
from tests.helpers import random_ids, tiny_model


class Halved(GatedMlp):
    def forward(self, x):
        return super().forward(x) / 2


class Annotated(GatedMlp):
    def note(self):
        return "the same arithmetic"


def first_mlp(model):
    return next((name, module) for name, module in model.named_modules() if isinstance(module, GatedMlp))


ALTERATIONS = {
    "forward is not longctx's": lambda model, name, mlp: setattr(mlp, "__class__", Halved),
    "fc1.forward is not longctx's": lambda model, name, mlp: setattr(mlp.fc1, "forward", lambda x: x),
    "hidden_states is not longctx's": lambda model, name, mlp: setattr(model, "hidden_states", lambda *_: None),
    "is a Identity": lambda model, name, mlp: model.set_submodule(name, nn.Identity()),
    "activation is not what": lambda model, name, mlp: setattr(mlp, "activation", "gelu_tanh"),
    "fc2.forward is not longctx's": lambda model, name, mlp: setattr(mlp.fc2, "forward", mlp.fc1.forward),
    "layers has 3 entries": lambda model, name, mlp: (layers := model.self_decoder.layers).append(layers[0]),
    "A hook changes": lambda model, name, mlp: mlp.register_forward_hook(lambda _, inputs, output: output / 2),
}


@pytest.mark.parametrize("message", ALTERATIONS)
def test_changed_code_is_refused(message):
    model = tiny_model("yoco")
    ALTERATIONS[message](model, *first_mlp(model))
    with pytest.raises(longctx.LongctxError, match=message):
        longctx.save(model, "out")
    assert not Path("out").exists()


def test_another_window_and_a_hook_on_every_module_are_refused():
    model = tiny_model("mistral")
    with (
        nn.modules.module.register_module_forward_hook(
            lambda each, _, out: out / 2 if isinstance(each, GatedMlp) else None
        ),
        pytest.raises(longctx.LongctxError, match="on every module"),
    ):
        longctx.save(model, "out")
    attention = model.model.layers[0].self_attn
    attention.spec = replace(attention.spec, window=2)
    with pytest.raises(longctx.LongctxError, match="spec is not what"):
        longctx.save(model, "out")


def test_a_hook_that_watches_and_a_subclass_that_only_adds_are_no_change():
    model, ids, seen = tiny_model("yoco").train(), random_ids(1, 9), []
    _, mlp = first_mlp(model)
    mlp.__class__ = Annotated
    mlp.register_forward_hook(lambda _, inputs, output: seen.append(output))
    longctx.save(model, "out")
    seen.clear()
    assert longctx.load("out")(ids).equal(model(ids))
    assert (len(seen), mlp.training) == (1, True)
