"""Run tutorials and store their outputs in a form that reads well with no kernel: no widgets, no progress bars.

python scripts/run_notebooks.py [NOTEBOOK ...]
"""

import os
import re
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
WIDGET = "application/vnd.jupyter.widget-view+json"


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    options = {"kernel_name": "python3", "record_timing": False, "store_widget_state": False, "coalesce_streams": True}
    NotebookClient(notebook, timeout=1800, **options).execute(cwd=str(path.parent))
    notebook.metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    for number, cell in enumerate(notebook.cells):
        cell.id = f"cell-{number}"
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if _is_lasting(output)]
            for output in cell.outputs:
                output.get("data", {}).pop(WIDGET, None)
    text = re.sub(r"/tmp/tmp\w+", "/tmp/folder", nbformat.writes(notebook))
    path.write_text(text + "\n", encoding="utf-8")


def _is_lasting(output: nbformat.NotebookNode) -> bool:
    data = output.get("data", {})
    return output.get("name") != "stderr" and (WIDGET not in data or "text/html" in data)


if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TQDM_DISABLE="1", PYTHONPATH=str(ROOT))
    for each in [Path(name) for name in sys.argv[1:]] or sorted((ROOT / "notebooks").glob("*.ipynb")):
        refresh(each)
