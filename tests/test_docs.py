"""The manual names what exists."""

import inspect
import re
import shlex
from pathlib import Path

import pytest

from tests.test_cli import COMMANDS
from tests.tuning import base_model

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def test_the_page_of_commands_has_each_once():
    listed = re.findall(r"^\| `([a-z -]+)` \|", (ROOT / "docs/commands.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(map(" ".join, COMMANDS))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_use_commands_and_flags_that_exist(page):
    for line in re.findall(r"^longctx (.*)", blocks(page), re.MULTILINE):
        words = shlex.split(line, comments=True)
        command = COMMANDS.get(tuple(words[:1])) or COMMANDS[tuple(words[:2])]
        flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        assert {word for word in words if word.startswith("--")} <= flags, line


def test_the_python_api_runs_as_it_is_shown():
    base_model()
    page = (ROOT / "docs/python-api.md").read_text().replace("HuggingFaceTB/SmolLM2-135M", "base")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names := {})
    assert names["logits"].shape == (1, 1, names["model"].config.vocab)
    assert Path("call.cache").is_file()
    for owner, call, arguments in re.findall(r"^\| `(model\.|)(\w+)\((.*?)\)` \|", page, re.MULTILINE):
        target = names["model"] if owner or call == "model" else names["tokenizer"]
        parameters = inspect.signature(getattr(target, "forward" if call == "model" else call)).parameters
        shown = re.findall(r"(?:^|, )(\w+)", arguments)
        assert set(shown) <= set(parameters), call


def blocks(page):
    return "\n".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)).replace("\\\n", " ")
