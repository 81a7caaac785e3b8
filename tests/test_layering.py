"""Heavy libraries load only when they are needed. import-linter holds the order of the folders."""

import collections
import re
import subprocess
import sys
from pathlib import Path

import workbench
from workbench.surgery.edit import EDITS

PACKAGE = Path(workbench.__file__).parent
DISPLAY = {"anywidget", "ipywidgets", "matplotlib", "pandas", "traitlets"}
PEERS = {"timm", "torchvision", "transformers"}


def test_editing_a_model_loads_no_library_for_display():
    script = (
        "import sys, torch, workbench; wb = workbench.Workbench(torch.nn.Linear(4, 4)); wb.prune(amount=0.5); "
        f"repr(wb); assert not (loaded := {DISPLAY | PEERS} & sys.modules.keys()), loaded"
    )
    subprocess.run([sys.executable, "-c", script], cwd=PACKAGE.parent, check=True)


def test_no_two_classes_share_a_name():
    sources = (path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py"))
    counts = collections.Counter(name for text in sources for name in re.findall(r"^class (\w+)", text, re.M))
    assert [name for name, count in counts.items() if count > 1] == []


def test_no_code_picks_out_steps_by_their_kind():
    """It asks the edit instead, so that a new edit needs no change elsewhere."""
    kinds = "|".join(EDITS)
    picks = re.compile(rf'\b(edit|kind) (==|!=|in|not in) [(\[{{]?"({kinds})"|[(\[{{]"({kinds})", "({kinds})"[,)\]}}]')
    assert picks.search('step.edit == "load"')
    assert picks.search('_CUTS = {"slim", "shrink"}')
    assert [path.name for path in PACKAGE.rglob("*.py") if picks.search(path.read_text(encoding="utf-8"))] == []
