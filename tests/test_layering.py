"""Heavy libraries load only when they are needed. import-linter holds the order of the folders."""

import subprocess
import sys
from pathlib import Path

import workbench

PACKAGE = Path(workbench.__file__).parent
DISPLAY = {"anywidget", "ipywidgets", "matplotlib", "pandas", "traitlets"}
PEERS = {"timm", "torchvision", "transformers"}


def test_editing_a_model_loads_no_library_for_display():
    script = (
        "import sys, torch, workbench; wb = workbench.Workbench(torch.nn.Linear(4, 4)); wb.prune(amount=0.5); "
        f"repr(wb); assert not (loaded := {DISPLAY | PEERS} & sys.modules.keys()), loaded"
    )
    subprocess.run([sys.executable, "-c", script], cwd=PACKAGE.parent, check=True)
