import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_installed_copy_trains_outside_the_checkout(form, monkeypatch):
    pip, source = [sys.executable, "-m", "pip", "--quiet"], f"git+{ROOT.as_uri()}"
    if form == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", ROOT], check=True)
        source = next(Path().glob("*.whl"))
    subprocess.run([*pip, "install", "--no-deps", "--target", "site", source], check=True)
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()))
    where = [sys.executable, "-c", "from longctx.config.presets import CONF_DIR; print(CONF_DIR)"]
    assert subprocess.check_output(where, text=True).strip() == str(Path("site/longctx/conf").absolute())
    subprocess.run(["site/bin/longctx", "train", "trainer.max_steps=2", "run_dir=run"], check=True)
    assert Path("run/checkpoints/step-0000002/model.safetensors").is_file()
