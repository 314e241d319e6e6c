import math

import pytest
import torch

from longctx.errors import ConfigError
from longctx.runtime.sampling import Sampler, Sampling
from tests.helpers import random_ids, tiny_model

LOGITS = torch.tensor([[0.1, 0.4, 0.2, 0.3]]).log()


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_p": 1e-6}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
        ({"temperature": 1, "min_p": 0.6}, [0, 4, 0, 3]),
        ({"temperature": 1, "logit_bias": [(0, math.log(5)), (1, -100)]}, [5, 0, 2, 3]),
        ({"temperature": 0, "top_k": 9}, [0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_filtered_distribution(settings, weights):
    choose = Sampler(Sampling(seed=0, **settings), torch.device("cpu"))
    counts = torch.cat([choose(LOGITS) for _ in range(2000)]).bincount(minlength=4)
    assert (counts / 2000).tolist() == pytest.approx([weight / sum(weights) for weight in weights], abs=0.035)
    assert (counts > 0).tolist() == [weight > 0 for weight in weights]


@pytest.mark.parametrize(
    ("settings", "tokens"), [({"presence_penalty": 1}, [1, 3, 2, 1, 1]), ({"frequency_penalty": 1}, [1, 3, 2, 1, 3])]
)
def test_penalties_count_the_reply_so_far(settings, tokens):
    choose = Sampler(Sampling(**settings), torch.device("cpu"))
    assert [choose(LOGITS).item() for _ in tokens] == tokens


@pytest.mark.parametrize("top_p", [1e-9, 0.5, 0.9, 0.999])
def test_top_p_keeps_what_sorting_all_tokens_would(top_p):
    logits = torch.randn(4, 500, generator=torch.Generator().manual_seed(0)).round()  # with many ties
    logits *= torch.tensor([[0], [1], [3], [9]])
    ranked, tokens = logits.double().softmax(-1).sort(descending=True, stable=True)
    kept = torch.zeros(4, 500, dtype=torch.bool).scatter(-1, tokens, ranked.cumsum(-1) - ranked < top_p)
    assert (Sampling(top_p=top_p).probabilities(logits) > 0).equal(kept)


def test_a_seed_repeats_a_row_whatever_else_is_in_the_batch():
    model, ids = tiny_model("yoco"), random_ids(3, 5)
    together = model.generate(ids, temperature=1.0, seed=0)
    assert model.generate(ids[1:2], temperature=1.0, seed=0).equal(together[1:2])
    assert not model.generate(ids, temperature=1.0, seed=1).equal(together)


def test_rows_stop_on_their_own():
    ids = random_ids(2, 5)
    free = tiny_model("yoco").generate(ids).tolist()
    stops = [free[0][2], free[1][6]]
    ends = [next(i for i, token in enumerate(row) if token in stops) for row in free]
    expected = [row[:end] + [row[end]] * (max(ends) + 1 - end) for row, end in zip(free, ends, strict=True)]
    model = tiny_model("yoco", eos_token_ids=stops[:1])
    assert model.generate(ids, stop_at_eos=True, stop_ids=stops[1:]).tolist() == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": torch.tensor([1, 2])}, r"\[batch, time\]"),
        ({"input_ids": torch.tensor([[96]])}, "holds 96, outside the vocabulary of 96"),
        ({"attention_mask": torch.ones(1, 3)}, r"attention_mask is \[1, 3\]"),
        ({"attention_mask": torch.zeros(1, 2)}, "all padding"),
        ({"top_p": 1.5}, "top_p=1.5"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ConfigError, match=message):
        tiny_model("yoco").generate(**{"input_ids": torch.tensor([[1, 2]])} | arguments)
