"""Imports point one way, and heavy libraries load only when something is shown."""

import ast
import subprocess
import sys
from pathlib import Path

import workbench

PACKAGE = Path(workbench.__file__).parent
LEVELS = {"__init__": 5, "__main__": 5, "cli": 5, "commands": 5, "bench": 4, "facade": 4, "widgets": 3, "views": 2}
LEVELS |= {"editing": 1, "streaming": 1}
DISPLAY = {"anywidget", "ipywidgets", "matplotlib", "pandas", "traitlets"}
PEERS = {"timm", "torchvision", "transformers"}


def imports_on_load(node):
    """Imports within functions and `if TYPE_CHECKING` do not run when the module loads."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import):
            yield from (alias.name for alias in child.names)
        elif isinstance(child, ast.ImportFrom):
            yield from (f"{child.module}.{alias.name}" for alias in child.names)
        elif not isinstance(child, ast.FunctionDef) and not ast.unparse(child).startswith("if TYPE_CHECKING"):
            yield from imports_on_load(child)


def test_imports_point_down():
    upward = []
    for path in PACKAGE.rglob("*.py"):
        level = LEVELS.get(path.relative_to(PACKAGE).with_suffix("").parts[0], 0)
        for name in imports_on_load(ast.parse(path.read_text(encoding="utf-8"))):
            library, part = [*name.split("."), ""][:2]
            above = LEVELS.get(part, 0) > level if library == "workbench" else library in DISPLAY and level < 2
            if above or library in PEERS:
                upward.append(f"{path.relative_to(PACKAGE)} imports {name}")
    assert upward == []


def test_editing_a_model_loads_no_library_for_display():
    script = (
        "import sys, torch, workbench; wb = workbench.Workbench(torch.nn.Linear(4, 4)); wb.prune(amount=0.5); "
        f"repr(wb); assert not (loaded := {DISPLAY | PEERS} & sys.modules.keys()), loaded"
    )
    subprocess.run([sys.executable, "-c", script], cwd=PACKAGE.parent, check=True)
