"""Runs the ```python blocks of each page in order, in one namespace. A ```py block is a fragment: it only parses."""

import ast
import re
import textwrap
from pathlib import Path

import pytest

from workbench.model.state.constraints import CONSTRAINTS
from workbench.surgery.edit import EDITS
from workbench.surgery.pruning.methods import METHODS
from workbench.surgery.replacing.registry import REPLACEMENTS
from workbench.widgets.navigation import tool_groups
from workbench.widgets.panel import PANELS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_blocks(page, language):
    found = re.findall(rf"^ *```{language}\n(.*?)^ *```$", page.read_text(encoding="utf-8"), re.M | re.S)
    return [textwrap.dedent(block) for block in found]


@pytest.fixture
def registries():
    """Takes back what a page registers."""
    tool_groups()
    before = [(registry, dict(registry)) for registry in (CONSTRAINTS, EDITS, METHODS, PANELS, REPLACEMENTS)]
    yield
    for registry, contents in before:
        registry.clear()
        registry.update(contents)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.usefixtures("registries")
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for number, block in enumerate(code_blocks(page, "python"), 1):
        exec(compile(block, f"{page.name}, block {number}", "exec"), names)
    for fragment in code_blocks(page, "py"):
        ast.parse(fragment)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
    for file, heading in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert heading in [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles]
