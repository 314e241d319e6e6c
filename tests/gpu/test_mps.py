"""Apple's GPU, simulated: it has no fp64, and only the operators for which PyTorch declares a kernel."""

import json
from contextlib import redirect_stdout, suppress
from functools import partial
from importlib.resources import files
from io import StringIO

import pytest
import torch
import yaml

from longctx.bench.gpu_check.format_checks import FORMATS, model_in_format
from longctx.bench.gpu_check.model_checks import decoded_logits, small_batch
from longctx.bench.gpu_check.plan import Plan
from longctx.errors import ConfigError, ResourceError
from longctx.kernels.checks import error
from longctx.sharding import ranks
from longctx.system.hardware import pick_device
from tests.gpu.test_jobs import served_step
from tests.helpers import VARIANTS, prose, tiny_model
from tests.processes import run_command
from tests.simulated_gpu import CPU, MPS, on_simulated_gpu, record
from tests.tuning import base_model

CASES = {name: partial(tiny_model, name) for name in VARIANTS}
CASES |= {name: partial(model_in_format, Plan(CPU, backend="auto", width=32), each) for name, each in FORMATS.items()}
CASES["kvzip"] = partial(tiny_model, "llama", eviction={"method": "kvzip", "keep": 0.5, "block_size": 32, "window": 8})


def operators_without_a_kernel():
    source = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text()
    declared = {each["func"].partition("(")[0]: each for each in yaml.load(source, yaml.CSafeLoader)}

    def has_kernel(name):
        entry = declared[name]
        keys = "".join(entry.get("dispatch", ()))
        if "MPS" in keys.replace("SparseMPS", "") or "Composite" in keys:
            return True
        return has_kernel(entry["structured_delegate"]) if "structured_delegate" in entry else not keys

    used = {name.removeprefix("aten.").removesuffix(".default") for name in record.functions}
    return {name for name in used - {"_scaled_dot_product_flash_attention_for_cpu"} if not has_kernel(name)}


def logits_on(device, name):
    ids, mask, _ = small_batch(device)
    return decoded_logits(CASES[name]().to(device), ids[:, 1:], mask).cpu()


def decode_all():
    return {name: logits_on(MPS, name) for name in CASES}, operators_without_a_kernel()


@pytest.mark.filterwarnings("ignore:The beacons are untrained")
def test_every_family_and_format_decodes_as_on_the_cpu():
    logits, missing = on_simulated_gpu(decode_all, device=MPS)
    assert not missing
    for name in CASES:  # the CPU's integer kernels round both operands
        assert error(logits[name], logits_on(CPU, name)) < (3e-2 if name in FORMATS else 1e-4), name


COMMANDS = [
    "generate --prompt Hello --max-new-tokens 9 --temperature 0.8 --top-p 0.9 --seed 0",
    "eval perplexity --data text.txt --window 32",
]


def outputs_on(device):
    outputs = []
    for command in COMMANDS:
        with redirect_stdout(StringIO()) as out, suppress(SystemExit):
            run_command(*command.split(), "--checkpoint", "base", "--device", device, "--json")
        outputs.append(json.loads(out.getvalue()))
    return outputs


def run_commands():
    return outputs_on("mps"), served_step(MPS)[1], operators_without_a_kernel()


def test_sampling_scoring_and_serving_give_the_cpus_results(tmp_path):
    base_model()
    (tmp_path / "text.txt").write_text(prose(30))
    (reply, score), events, missing = on_simulated_gpu(run_commands, device=MPS)
    expected_reply, expected_score = outputs_on("cpu")
    assert reply["text"] == expected_reply["text"]
    assert score["perplexity"] == pytest.approx(expected_score["perplexity"], rel=1e-5)
    assert (events, missing) == (3, set())


def test_what_cannot_run_there_says_so(cli, monkeypatch):
    monkeypatch.setattr(torch.mps, "device_count", lambda: 0)
    with pytest.raises(ResourceError, match="sees 0 GPUs"):
        pick_device("mps")
    assert "Use --device cpu" in cli("compress", base_model(), "small", "--device", "mps").error
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    with pytest.raises(ConfigError, match="runs in one process"):
        ranks.launch("mps", 2)
