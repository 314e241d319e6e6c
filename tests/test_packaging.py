import io
import re
import subprocess
import sys
from pathlib import Path

import pytest
import requests

from tests.helpers import prose
from tests.tuning import base_model

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_installed_copy_trains_compresses_chats_and_serves_outside_the_checkout(form, cli, monkeypatch):
    pip, source = [sys.executable, "-m", "pip", "--quiet"], f"git+{ROOT.as_uri()}"
    if form == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", ROOT], check=True)
        source = next(Path().glob("*.whl"))
    subprocess.run([*pip, "install", "--no-deps", "--target", "site", source], check=True)
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()))
    where = [sys.executable, "-c", "from longctx.config.presets import CONF_DIR; print(CONF_DIR)"]
    assert subprocess.check_output(where, text=True).strip() == str(Path("site/longctx/conf").absolute())
    Path("text.txt").write_text(prose(4000))
    train = "train model=llama_tiny tokenizer=bytes data.path=text.txt data.seq_len=512 trainer.max_steps=2 run_dir=run"
    compress = "compress run small --data text.txt compress.tail=64 compress.gate_steps=2 compress.samples=1"
    for arguments in (train, compress):
        subprocess.run(["site/bin/longctx", *arguments.split()], check=True)
    chat = ["chat", str(base_model()), "--temperature", "0", "--max-new-tokens", "8"]
    said = subprocess.check_output(["site/bin/longctx", *chat], input="Who?\n", encoding="utf-8")
    monkeypatch.setattr("sys.stdin", io.StringIO("Who?\n"))
    assert said.strip()
    assert said == cli(*chat).out
    serve = ["site/bin/longctx", "serve", "--checkpoint", "small", "--port", "0"]
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://\S+/v1", line)))
            request = {"prompt": "It was", "max_tokens": 3, "ignore_eos": True}
            reply = requests.post(f"{url}/completions", json=request, timeout=300).json()
        finally:
            server.terminate()
    assert reply["usage"]["completion_tokens"] == 3
