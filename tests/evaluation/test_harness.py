"""Every document's result equals that of the harness's own Hugging Face backend."""

import json
from pathlib import Path

import pytest
import torch
import yaml

import longctx
from tests.helpers import assert_close, decoding_losses, prose, random_ids, tiny_model
from tests.sharding.commands import run_on_ranks
from tests.tuning import base_model, read_lines, write_records

TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    },
    "roll": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "text",
        "generation_kwargs": {"until": ["\n", "e"], "max_gen_toks": 12},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture(autouse=True)
def _tasks(monkeypatch):
    for name, value in {"HF_DATASETS_CACHE": "datasets", "HF_DATASETS_OFFLINE": "1"}.items():
        monkeypatch.setenv(name, value)
    texts = ["One, two, three,", "It was a dark and stormy ", *(prose(words, words) for words in (3, 9, 70))]
    write_records("tasks/data.jsonl", [{"text": text, "choices": ["four", "the long night", "世界"]} for text in texts])
    data = {
        "data_files": {"test": str(Path("tasks/data.jsonl").resolve())},
        "cache_dir": str(Path("datasets").resolve()),
    }
    for name, task in TASKS.items():
        common = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": data,
            "test_split": "test",
            "doc_to_text": "text",
        }
        Path(f"tasks/{name}.yaml").write_text(yaml.safe_dump(common | task))


def flat(value):
    return [item for part in value for item in flat(part)] if isinstance(value, list | tuple) else [value]


def assert_same_as_the_harness(cli, ours, theirs):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    tasks = ["--tasks", "choose,r*", "--tasks", "tasks/write.yaml", "--include-path", "tasks"]
    result = cli(
        "eval",
        "harness",
        "--checkpoint",
        ours,
        *tasks,
        "--max-length",
        48,
        "--batch-size",
        3,
        "--samples",
        "samples.jsonl",
        "--json",
    )
    expected = lm_eval.simple_evaluate(
        HFLM(theirs, device="cpu", dtype="float32", max_length=48),
        tasks=list(TASKS),
        task_manager=TaskManager(include_path="tasks", include_defaults=False),
    )
    for score in result.json["scores"]:
        assert score["value"] == pytest.approx(expected["results"][score["task"]][f"{score['metric']},none"], rel=1e-5)
    samples = read_lines("samples.jsonl")
    assert (len(result.json["scores"]), len(samples)) == (3, 15)
    assert "lose their start" in result.err
    for sample in samples:
        wanted = flat(expected["samples"][sample["task"]][sample["doc_id"]]["resps"])
        assert flat(sample["resps"]) == [
            pytest.approx(x, rel=1e-5, abs=1e-4) if type(x) is float else x for x in wanted
        ]
    return samples


def test_a_tiny_gpt2(cli):
    assert cli("convert", "native-to-hf", base_model("gpt2"), "exported").status == 0
    settings = Path("exported/tokenizer_config.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    assert_same_as_the_harness(cli, "base", "exported")


@pytest.mark.slow
def test_the_real_gpt2(cli):
    samples = assert_same_as_the_harness(cli, "openai-community/gpt2", "openai-community/gpt2")
    assert any(value is True for sample in samples for value in flat(sample["resps"]))  # some choice is the greedy one


MADE_UP_DATA = """
import json, pathlib, datasets
from lm_eval.tasks.ruler.common_utils import get_tokenizer, resolve_tokenizer_name

def make(**metadata):
    ids = get_tokenizer(resolve_tokenizer_name(metadata)).encode("the whale", add_special_tokens=False)
    pathlib.Path("seen.json").write_text(json.dumps([ids, metadata["max_seq_lengths"]]))
    return {"test": datasets.Dataset.from_list([{"text": "the whale"}])}
"""


def test_a_task_that_makes_its_data_gets_lengths_and_the_tokenizer_but_no_code_that_it_names(cli):
    Path("tasks/made.py").write_text(MADE_UP_DATA)
    task = yaml.safe_dump({"task": "made", "test_split": "test"} | TASKS["roll"])
    Path("tasks/made.yaml").write_text(f"{task}custom_dataset: !function made.make\n")
    settings = Path(base_model("yoco"), "tokenizer_config.json")
    changes = {"tokenizer_class": "PreTrainedTokenizerFast", "auto_map": {"AutoTokenizer": [None, "absent.Code"]}}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | changes))
    run = ["eval", "harness", "--checkpoint", "base", "--tasks", "tasks/made.yaml"]
    ids = longctx.load_tokenizer("base").encode("the whale")
    for more, lengths in (["--max-length", 9000], [4096, 8192]), (["--metadata", '{"max_seq_lengths": [64]}'], [64]):
        assert cli(*run, *more, "--json").json["scores"]
        assert json.loads(Path("seen.json").read_text()) == [ids, lengths]
    assert "no JSON object" in cli(*run, "--metadata", "[1]").error


def test_a_continuation_is_greedy_if_decoding_gives_it():
    model, prompt = tiny_model("yoco"), random_ids(1, 9)
    ids = torch.cat([prompt, model.generate(prompt, max_new_tokens=4)], 1).repeat(2, 1)
    ids[1, -1] = (ids[1, -1] + 1) % 96
    targets = ids[:, 1:].masked_fill(torch.arange(12) < 8, -100)
    losses, greedy = decoding_losses(model, ids[:, :-1], targets)
    assert greedy == (True, False)
    assert_close(losses.float(), model.token_losses(ids[:, :-1], targets).sum(1))


def test_tasks_that_cannot_run(cli):
    run = ["eval", "harness", "--checkpoint", base_model("yoco"), "--tasks"]
    assert "does not exist" in cli(*run, "missing.yaml").error
    assert "12 new tokens" in cli(*run, "tasks/write.yaml", "--max-length", 12).error
    Path("tasks/data.jsonl").unlink()
    assert "data.jsonl" in cli(*run, "tasks/roll.yaml").error


def test_two_ranks_give_the_scores_of_one(cli):
    command = ["eval", "harness", "--checkpoint", str(base_model()), "--tasks", "tasks/choose.yaml,tasks/roll.yaml"]
    split = run_on_ranks(2, {"harness": [*command, "--world-size", "2"]})["harness"]["scores"]
    alone = cli(*command, "--json").json["scores"]
    assert len(alone) == 2
    assert [score["value"] for score in split] == pytest.approx([score["value"] for score in alone], rel=1e-4)
