"""What a run of several stages keeps and reads on each rank."""

import gc

import pytest
from torch.multiprocessing.reductions import StorageWeakRef

from longctx.cli import app
from longctx.data import source_files
from longctx.lit_modules import LanguageModelModule
from longctx.sharding import ranks
from longctx.sharding.collectives import to_local
from tests.processes import on_ranks

STRATEGIES = ["fsdp", "tp", "cp", "ddp"]


def observe(quick):
    gc.disable()  # a collection may come at any time, or never
    build, digest, found = LanguageModelModule._build, source_files._digest, {}

    def watched_build(module):
        alive.append(sum(not each.expired() for each in storages))
        return build(module)

    def note_storages(module):
        moments = [state["exp_avg"] for state in module.trainer.optimizers[0].state.values()]
        storages.extend(
            StorageWeakRef(to_local(x.detach()).untyped_storage()) for x in (*module.parameters(), *moments)
        )

    LanguageModelModule._build, LanguageModelModule.on_train_end = watched_build, note_storages
    source_files._digest = lambda path: hashed.append(path) or digest(path)
    for strategy in STRATEGIES:
        alive, storages, hashed = [], [], []
        stages = ["trainer.max_steps=2", "stages=[{seq_len: 8}, {seq_len: 16}]", f"strategy={strategy}"]
        app(["train", *quick, *stages, f"run_dir={strategy}"], standalone_mode=False)
        found[strategy] = ranks.all_gather_object((alive, len(hashed)))
    return found


@pytest.fixture(scope="module")
def observed(quick, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("stages"))
        return on_ranks(2, observe, quick)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_stage_starts_with_no_weight_or_moment_of_the_one_before_alive(observed, strategy):
    assert [alive for alive, _ in observed[strategy]] == [[0, 0], [0, 0]]


def test_only_rank_0_hashes_the_corpus(observed):
    first, second = (hashed for _, hashed in observed["fsdp"])
    assert first > second == 0
