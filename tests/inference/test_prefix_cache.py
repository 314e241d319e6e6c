"""Whatever the prefix cache holds, has lost or has had damaged, a reply is that of a model which starts afresh."""

import errno
import random
import shutil
from contextlib import ExitStack
from pathlib import Path
from tempfile import mkdtemp

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import longctx
from longctx.cache.snapshots import snapshot_lengths
from longctx.checkpoints.cache_file import read_header
from longctx.errors import CheckpointError
from longctx.inference.prefix_files import open_folder
from longctx.loading import build
from longctx.loading.sources import open_with
from longctx.models.device_map import CPU
from tests.helpers import VARIANTS, saved, tiny_model
from tests.inference.scheduling import (
    KINDS,
    PLENTY,
    ask,
    job_for,
    model_of,
    scheduler_for,
    submitted,
    text,
)
from tests.models.test_adapted import adapted
from tests.models.test_compressed import compressed

END = 0  # of a message
pytestmark = pytest.mark.filterwarnings("ignore::longctx.models.base.LengthWarning")


def assert_fresh(model, prompt, answer, tolerance=1e-4):
    """Beside the model's own loop, on a new cache and with the prompt in one call."""
    cache = model.new_cache()
    logits = model.prefill(torch.tensor([prompt]), cache=cache)[0]
    assert answer.tokens
    for token, logprob in zip(answer.tokens, answer.logprobs, strict=True):
        assert (token, logprob) == (logits.argmax(), pytest.approx(logits.log_softmax(-1).max().item(), abs=tolerance))
        logits = model(torch.tensor([[token]]), cache=cache)[0, 0]


def stored(folder):
    return sorted(Path(folder).glob("*.prefix"))


ACTIONS = st.tuples(
    st.sampled_from(["say", "say", "edit", "again", "hang up", "restart"]), st.integers(0, 1), st.integers(1, 45)
)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=4)
@given(
    actions=st.lists(ACTIONS, min_size=6, max_size=9),
    memory=st.sampled_from([PLENTY, 0, 40_000]),
    disk=st.sampled_from([PLENTY, 90_000]),
)
def test_conversations_with_edits_evictions_and_restarts(kind, actions, memory, disk):
    model, path, conversations = model_of(kind), Path(mkdtemp(dir=".")), [text(40), text(20)]
    with ExitStack() as process:
        scheduler = scheduler_for(model, memory, process.enter_context(open_folder(path)), disk)
        for seed, (action, which, size) in enumerate(actions, 1):
            prompt = conversations[which]
            if action == "restart":
                process.close()
                assert sum(file.stat().st_size for file in stored(path)) <= disk
                scheduler = scheduler_for(model, memory, process.enter_context(open_folder(path)), disk)
            elif action == "edit":
                place = size * len(prompt) // 46
                prompt = [*prompt[:place], *text(size % 4, seed), *prompt[place + 1 :]]
            elif action != "again":
                prompt = [*prompt, *text(size, seed), END]
            if action == "hang up":
                submitted(scheduler, job := job_for(prompt, 30))
                scheduler.step()
                job.cancelled = True
            answer = ask(scheduler, prompt, 3, [END])
            assert_fresh(model, prompt, answer)
            assert scheduler.prefixes.store.memory_bytes <= memory
            conversations[which] = prompt if action == "again" else prompt + answer.tokens


@pytest.mark.parametrize("kind", sorted({*KINDS, *VARIANTS} - {"dynamic_rope"}))
def test_a_document_is_read_once_in_memory_and_after_a_restart(kind):
    model, document = model_of(kind), text(300)
    first, second, third = (document + text(20, seed) for seed in (1, 2, 3))
    with open_folder(Path("cache")) as folder:
        scheduler = scheduler_for(model, folder=folder)
        assert ask(scheduler, first).cached == 0
        assert ask(scheduler, first).cached == len(first) - 1
        answer = ask(scheduler, second)
        assert len(document) - 32 <= answer.cached <= len(document)
        assert_fresh(model, second, answer)
    with open_folder(Path("cache")) as folder:
        answer = ask(scheduler_for(model, folder=folder), third)
    assert len(document) - 16 < answer.cached <= len(document)
    assert_fresh(model, third, answer)


@pytest.mark.parametrize("kind", ["beacon_adapting", "dynamic_rope"])
def test_a_model_that_adapts_to_a_length_does_not_take_a_shorter_prompts_cache(kind):
    scheduler = scheduler_for(model := model_of(kind))
    ask(scheduler, text(40))
    assert_fresh(model, text(200), answer := ask(scheduler, text(200)))
    assert (answer.cached, ask(scheduler, text(200)).cached) == (0, 199)


@pytest.mark.parametrize("dtype", ["bf16", "int8", "int4"])
def test_a_quantized_cache_is_restored_as_it_was(dtype):
    model, answers = tiny_model("qwen2", head_dim=32, cache_dtype=dtype).eval(), []
    for _ in range(2):
        with open_folder(Path("cache")) as folder:
            answers.append(ask(scheduler_for(model, folder=folder), text(50)))
    assert answers[1] == (answers[0].tokens, pytest.approx(answers[0].logprobs, abs=1e-4), 49)


@pytest.mark.parametrize("kind", ["llama", "yoco"])
def test_a_new_turn_reads_and_stores_only_itself(kind):
    scheduler, prompt = scheduler_for(model_of(kind)), text(400)
    reply, before = ask(scheduler, prompt).tokens, scheduler.prefixes.store.memory_bytes
    assert ask(scheduler, prompt + reply + text(10)).cached == len(prompt) + len(reply) - 1
    assert scheduler.prefixes.store.memory_bytes < 1.4 * before


@given(st.integers(1, 10**6), st.integers(0, 10**6) | st.integers(0, 20_000), st.integers(1, 32))
def test_snapshots_are_few_and_near_any_edit(length, distance, even):
    lengths = list(snapshot_lengths(0, length, 0, [], even))
    parting = max(length - distance, 0)
    nearest = max(each for each in (0, *lengths) if each <= parting)
    assert len(lengths) <= even + 8
    assert parting - nearest < 512 if distance <= 512 * (even - 1) else length - nearest <= 4 * (distance + 512)


@pytest.mark.parametrize("kind", ["granite_hybrid", "qwen3_5"])
def test_a_hybrid_reads_the_changed_tokens_and_at_most_512_more(kind):
    model, start = model_of(kind), [*text(30), END, *text(1300, 1)]
    first = [*start, *text(1500, 2), END]
    second, edited = [*start, *text(9, 3), END], [*first[:-700], *text(9, 4), END]
    with open_folder(Path("cache")) as folder:
        scheduler = scheduler_for(model, folder=folder, chunk_size=512)
        ask(scheduler, first, 2, [END])
        assert_fresh(model, second, answer := ask(scheduler, second, 2, [END]))
        assert len(second) - answer.cached <= 10 + 512
    with open_folder(Path("cache")) as folder:
        assert_fresh(model, edited, answer := ask(scheduler_for(model, folder=folder), edited, 2, [END]))
    assert len(edited) - answer.cached <= 10 + 512


def test_the_least_recently_used_goes_first_and_its_end_before_its_start():
    model, (a, b, c) = model_of("llama"), (text(240, seed) for seed in range(3))
    scheduler = scheduler_for(model, memory=180_000)
    for prompt in (a, b, a, c):
        ask(scheduler, prompt, 1)
    assert ask(scheduler, a, 1).cached == 239
    assert 0 < ask(scheduler, b, 1).cached < 200


def test_a_folder_remembers_the_order_of_use_and_shrinks_to_a_lower_bound():
    model, a, b = model_of("llama"), text(100, 1), text(100, 2)
    for prompt in (a, b, a):
        with open_folder(Path("cache")) as folder:
            ask(scheduler_for(model, folder=folder), prompt, 1)
    Path("cache/notes.txt").write_text("not ours")
    with open_folder(Path("cache")) as folder:
        scheduler = scheduler_for(model, folder=folder, disk=40_000)
        assert (ask(scheduler, a, 1).cached, ask(scheduler, b, 1).cached) == (99, 0)
    assert sum(file.stat().st_size for file in stored("cache")) <= 40_000
    assert Path("cache/notes.txt").exists()


@pytest.mark.parametrize("other", ["weights", "setting"])
def test_another_model_finds_nothing_and_leaves_it(other):
    model, changed = model_of("llama"), tiny_model("llama", **({"rope_theta": 77.0} if other == "setting" else {}))
    if other == "weights":
        changed.model.layers[0].mlp.up_proj.weight.data[0, 0] += 1e-3
    for each, cached in ((model, 0), (changed, 0), (model, 49)):
        with open_folder(Path("cache")) as folder:
            assert ask(scheduler_for(each, folder=folder), text(50)).cached == cached


def test_a_damaged_file_is_a_miss_and_is_written_again():
    model, prompt, rng = model_of("yoco"), text(60), random.Random(0)
    with open_folder(Path("whole")) as folder:
        ask(scheduler_for(model, folder=folder), prompt, 1)
    misses = 0
    for trial in range(24):
        victim = rng.choice(stored(path := shutil.copytree("whole", Path(f"damaged-{trial}"))))
        data = bytearray(victim.read_bytes())
        place = rng.randrange(len(data) if trial % 2 else 500)  # the header, too
        data[place] ^= 1 << rng.randrange(8)
        victim.write_bytes(data if trial % 3 else data[:place])
        with open_folder(path) as folder:
            assert_fresh(model, prompt, answer := ask(scheduler_for(model, folder=folder), prompt, 2))
        misses += answer.cached < 59
        with open_folder(path) as folder:
            assert ask(scheduler_for(model, folder=folder), prompt, 1).cached == 59
    assert misses


def test_the_blocks_after_a_lost_one_are_counted_once_when_they_are_read_again():
    model, prompt = model_of("llama"), text(400)
    with open_folder(Path("cache")) as folder:
        ask(scheduler := scheduler_for(model, 0, folder, 10**6), prompt, 1)
        counted, files = scheduler.prefixes.store.disk_bytes, stored("cache")
        next(file for file in files if read_header(file).notes["start"] == 0).unlink()
        assert [ask(scheduler, prompt, 1).cached for _ in range(2)] == [0, 399]
    assert (scheduler.prefixes.store.disk_bytes, stored("cache")) == (counted, files)


def test_a_folder_that_is_emptied_meanwhile_is_a_miss():
    model, prompt = model_of("llama"), text(60)
    with open_folder(Path("cache")) as folder:
        ask(scheduler := scheduler_for(model, 0, folder), prompt)
        for file in stored("cache"):
            file.unlink()
        assert_fresh(model, prompt, answer := ask(scheduler, prompt))
        assert answer.cached == 0


def test_a_full_disk_is_reported_once_and_leaves_the_memory_working(monkeypatch, logged):
    def full(path, *_):
        path.write_bytes(b"a part")
        raise OSError(errno.ENOSPC, "No space left on device")

    model, prompt = model_of("yoco"), text(200)
    monkeypatch.setattr("longctx.checkpoints.cache_file.write_weights", full)
    with open_folder(Path("cache")) as folder:
        ask(scheduler := scheduler_for(model, folder=folder), prompt)
        assert_fresh(model, prompt, answer := ask(scheduler, prompt))
    assert answer.cached == 199
    assert len({id(record) for record in logged.records if "No space left" in record.getMessage()}) == 1
    assert {each.name for each in Path("cache").iterdir()} <= {".lock"}


def test_a_folder_has_one_process():
    with (
        open_folder(Path("cache")),
        pytest.raises(CheckpointError, match="another --cache-dir"),
        open_folder(Path("cache")),
    ):
        pass


def test_the_first_format_still_opens():
    fixtures = Path(__file__).parents[1] / "compatibility"
    model, prompt = longctx.load(fixtures / "format_1/caches/yoco", device="cpu"), [i * 7 % 31 for i in range(40)]
    with open_folder(shutil.copytree(fixtures / "prefixes_1", Path("cache"))) as folder:
        answer = ask(scheduler_for(model, folder=folder), prompt)
    assert answer.cached == 39
    assert_fresh(model, prompt, answer)


@pytest.mark.parametrize("full_heads", [None, [[1], [], [0, 1], [0]]])
def test_a_compressed_models_reply_is_that_of_a_fresh_server_whatever_came_before(full_heads):
    settings = {"full_heads": full_heads, "window": 5, "sinks": 2, "split": 2, "tail": 12}
    model = tiny_model("llama", n_layers=4, compression=settings).eval()
    scheduler, prompt, rng = scheduler_for(model), text(100), random.Random(0)
    for length in (8, 50):
        ask(scheduler, prompt[:length])
    for turn in range(5):
        assert_fresh(model, prompt, answer := ask(scheduler, prompt, 4))
        assert 0 < answer.cached <= len(prompt) - 12
        prompt = prompt + answer.tokens + text(rng.randrange(1, 30), turn)


def test_a_file_of_the_users_in_the_folder_is_left_alone():
    Path("notes.prefix").write_text("mine")
    with open_folder(Path.cwd()) as folder:
        assert folder.entries(lambda _: False) == []
    assert Path("notes.prefix").read_text() == "mine"


@pytest.mark.parametrize("cache_dtype", ["auto", "int8"])
def test_a_compressed_model_answers_from_its_folder_as_from_a_new_cache(cache_dtype):
    model, document = compressed(cache_dtype=cache_dtype, backend="reference"), text(300)
    for seed in (1, 1, 2):
        with open_folder(Path("cache")) as folder:
            answer = ask(scheduler_for(model, folder=folder), prompt := document + text(20, seed))
        assert_fresh(model, prompt, answer, 1e-4 if cache_dtype == "auto" else 1e-2)  # a tie may round either way
    assert len(document) - 32 <= answer.cached <= len(document)


def test_a_model_takes_nothing_from_a_folder_that_a_slightly_different_one_filled():
    base = open_with(saved(tiny_model("llama"), "base"), [])
    models = [build(base.with_settings(each), CPU) for each in ({}, {"cache_dtype": "int8"}, {"quantization": "nf4"})]
    for alpha in (16, 32):
        torch.manual_seed(0)
        models.append(build(adapted(base, alpha=alpha), CPU))
    models.append(tiny_model("windowed_heads"))
    for model in models:
        with open_folder(Path("cache")) as folder:
            assert ask(scheduler_for(model, folder=folder), text(60)).cached == 0


def test_opening_the_folder_removes_what_a_kill_left_before_a_write_began(tmp_path):
    (empty := tmp_path / "prefixes" / ".entry.a.longctx-partial").mkdir(parents=True)
    with open_folder(empty.parent):
        assert not empty.exists()
