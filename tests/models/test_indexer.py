"""One learned choice of tokens for all cross layers."""

import pytest
import torch
import torch.nn.functional as F

import longctx
from longctx.cache.pages import Pages, pack
from longctx.checkpoints.untrained import untrained
from longctx.errors import ConfigError
from longctx.kernels import IGNORE
from longctx.kernels.indexed_attention import choose_keys
from longctx.kernels.kv import DenseKVView, PagedKVView
from longctx.kernels.pages import HeadGroup
from longctx.kernels.quantized import unpack_entries
from longctx.loading.fast import fast_overrides
from longctx.models.yoco import indexer
from tests.helpers import assert_close, random_ids, saved, tiny_config, tiny_model, with_gradients

ONE, TWO = HeadGroup((0,)), HeadGroup((0, 1))


def indexed(variant="yoco_recall", top_k=6, distillation=0.1, **settings):
    return tiny_model(variant, indexer={"top_k": top_k, "dim": 8, "distillation": distillation}, **settings)


def by_definition(q, k, v, index_q, index_k, top_k):
    """For one sequence, a query at a time. The last query sits on the last key."""
    outputs = []
    for t, seen in enumerate(range(k.shape[1] - q.shape[1] + 1, k.shape[1] + 1)):
        slots = (index_k[0, :seen, 0] @ index_q[0, t, 0]).topk(min(top_k, seen)).indices
        keys, values = (x[0, slots].transpose(0, 1) for x in (k, v))
        outputs.append(F.scaled_dot_product_attention(q[0, t, :, None], keys, values, enable_gqa=True)[:, 0])
    return torch.stack(outputs)[None]


def in_pages(k, v, group, dtype, cuts):
    pages = Pages(group, k.shape[3], dtype)
    for part in pack(torch.cat([k, v]), dtype).transpose(1, 2).tensor_split(cuts, 2):
        kv = pages.append(part, k)
    return kv


def test_masked_attention_and_its_gradients_are_those_of_the_definition():
    q, k, v, index_q, index_k = (torch.randn(1, 270, heads, 8).double() for heads in (4, 2, 2, 1, 1))  # two blocks

    def masked(q, k, v):
        views = DenseKVView(k, v, None, [TWO]), DenseKVView(index_k, index_k, None, [ONE])
        return choose_keys(*views, index_q, 9, "auto").attend(q, "auto")

    expected = with_gradients(lambda *inputs: by_definition(*inputs, index_q, index_k, 9), q, k, v)
    torch.testing.assert_close(with_gradients(masked, q, k, v), expected)


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("dtype", ["fp32", "bf16", "int8", "int4"])
@pytest.mark.parametrize(("length", "queries"), [(21, 3), (700, 1), (700, 20)])
@torch.no_grad()
def test_a_choice_in_pages_is_that_of_the_definition(length, queries, dtype, backend):
    k, v, index_k = (torch.randn(1, length, heads, 32) for heads in (2, 2, 1))
    q, index_q, cuts = torch.randn(1, queries, 4, 32), torch.randn(1, queries, 1, 32), [length // 7, length // 2]
    views = (
        PagedKVView([[in_pages(*each, dtype, cuts)]], [queries]) for each in [(k, v, TWO), (index_k, index_k, ONE)]
    )
    k, v, index_k = (unpack_entries(pack(x, dtype), 32, torch.float32) for x in (k, v, index_k))
    found, expected = (
        choose_keys(*views, index_q, 20, backend).attend(q, backend),
        by_definition(q, k, v, index_q, index_k, 20),
    )
    # The kernel for a quantized cache rounds its queries and weights. One wrong key of 20 would move far more.
    torch.testing.assert_close(found, expected, atol=2e-3 if dtype.startswith("int") else 1e-5, rtol=0)


def test_a_short_text_is_read_densely_and_the_indexer_can_be_taken_away():
    folder, ids = saved(model := indexed(), "indexed"), random_ids(2, 30)
    dense = longctx.load(folder, ["model.indexer=null"])
    assert_close(model(ids)[:, :6], dense(ids)[:, :6])
    assert not torch.allclose(model(ids)[:, 6:], dense(ids)[:, 6:], atol=1e-2)
    assert_close(longctx.load(folder, ["model.indexer.top_k=30"])(ids), dense(ids))


@pytest.mark.parametrize("recompute", [False, True])
def test_training_draws_the_index_towards_the_mean_of_dense_attention(monkeypatch, recompute):
    monkeypatch.setattr(indexer, "_DISTILLED_AT_ONCE", 7)
    model, ids = indexed(distillation=0.3, activation_checkpointing=recompute).double(), random_ids(2, 30)
    targets, parameters = ids.masked_fill(torch.rand(2, 30) < 0.4, IGNORE), list(model.parameters())
    targets[:, :4] = IGNORE
    total = model.train().loss(ids, targets)[0]
    found = torch.autograd.grad(total, parameters)

    seen, cross = {}, model.eval().cross_decoder
    for name, module in cross.named_modules():
        module.register_forward_hook(lambda _, __, out, name=name: seen.update({name: out}))
    plain = F.cross_entropy(model(ids).mT, targets, reduction="sum")

    def heads(name):
        return F.rms_norm(seen[name].unflatten(2, (-1, 8)), (8,), eps=1e-5).transpose(1, 2)

    def softmax(q, k):
        return (q @ k.mT / 8**0.5 + torch.full((30, 30), -torch.inf).triu(1)).softmax(-1)

    keys, growth = heads("k_proj").repeat_interleave(2, 1), torch.arange(2, 32).double().log()[:, None]
    scales = [layer.mixer.softmax_scale[:, None, None] * growth for layer in cross.layers]
    teachers = [softmax(heads(f"layers.{n}.mixer.q_proj") * scale, keys) for n, scale in enumerate(scales)]
    student = softmax(seen["indexer.q_proj"], heads("indexer.k_proj")[:, 0])
    entropy = -(torch.cat(teachers, 1).mean(1).detach() * student.clamp(min=1e-300).log()).sum(-1)
    torch.testing.assert_close(total, plain)
    expected = torch.autograd.grad(plain + 0.3 * entropy[targets != IGNORE].sum(), parameters)
    torch.testing.assert_close(found, expected)


@torch.no_grad()
def test_scoring_only_the_last_tokens_makes_the_same_choices():
    model, ids = indexed(), random_ids(2, 30)
    targets = ids.masked_fill(torch.arange(30) < 27, IGNORE)
    assert_close(model.token_losses(ids, targets, as_decoded=True), model.token_losses(ids, targets))


def test_packed_and_padded_documents_teach_what_they_would_alone():
    model, ids = indexed("yoco").double().train(), random_ids(1, 30)
    mask, documents = (torch.arange(30) >= 4)[None], (torch.arange(30) >= 13).long()[None]
    alone = sum(model.loss(part, part)[0] for part in (ids[:, 4:13], ids[:, 13:]))
    losses = model.loss(ids, ids, mask, documents)[0], alone
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses))


@pytest.mark.parametrize("setting", [{"attend_top_k": 4}, {"sparse_attention": True}])
def test_a_second_way_to_choose_keys_is_refused(setting):
    with pytest.raises(ConfigError, match=f"model.indexer and model.{min(setting)} both choose"):
        indexed(**setting)


def test_fast_leaves_the_choice_to_the_indexer():
    added = fast_overrides(untrained(tiny_config("yoco_mamba_indexed"), 0), [], "cpu")
    assert "model.cache_dtype=int8" in added
    assert "model.sparse_attention=true" not in added
