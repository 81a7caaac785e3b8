"""Copy the tutorials into a folder, never over an existing file, and open JupyterLab there."""

import argparse
import importlib.util
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

from workbench.base.errors import WorkbenchError
from workbench.base.files import as_path
from workbench.base.optional import install_advice
from workbench.checkpoints.reader import read_checkpoint
from workbench.surgery.python_code import literal

_PACKAGE = Path(__file__).parents[1]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", default="workbench-tutorials", help="default: workbench-tutorials")
    parser.add_argument("--open", metavar="FILE", help="start on a new notebook that explores this checkpoint")
    parser.add_argument("--ip", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--port", help="the port to listen on")
    parser.epilog = "Other options go to JupyterLab. Join a value to its option, as in --no-browser --log-level=WARN."
    parser.set_defaults(passed_on=[])


def run(options: argparse.Namespace) -> int:
    if importlib.util.find_spec("jupyterlab") is None:
        raise WorkbenchError(f"JupyterLab is not installed. {install_advice('lab')}")
    folder = as_path(options.folder).absolute()
    source = None if options.open is None else _checkpoint_source(options.open)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tutorials = copy_tutorials(folder)
        first = tutorials[0] if source is None else explorer_notebook(folder, source)
    except OSError as error:
        raise WorkbenchError(f"The tutorials cannot be copied to '{folder}': {error.strerror}.") from error
    command = [sys.executable, "-m", "jupyterlab", str(first), f"--ServerApp.root_dir={folder}"]
    # Jupyter prints this page's address, with the port that it got and, if it made the token itself, with that too.
    command += [f"--LabApp.default_url=/lab/tree/{quote(first.name)}"]
    command += [f"--{name}={value}" for name in ("ip", "port") if (value := getattr(options, name)) is not None]
    command += ["--allow-root", *options.passed_on]  # as in most containers, where Jupyter would refuse to start
    if source_of_token := _own_token(options.passed_on):
        note = (
            f"Jupyter keeps your token out of its log. In the address below, put {source_of_token} in place of '...'."
        )
        print(note, file=sys.stderr, flush=True)
    if os.name == "posix":
        os.execve(sys.executable, command, os.environ)
    return subprocess.call(command)


def _own_token(passed_on: list[str]) -> str:
    """Where the user has set a token, if anywhere that can be seen from here."""
    for name, _, value in (option.partition("=") for option in passed_on):
        if name.endswith(".token"):
            return f"the value of {name}" if value else ""
    if os.environ.get("JUPYTER_TOKEN"):
        return "the value of JUPYTER_TOKEN"
    return "the contents of JUPYTER_TOKEN_FILE" if os.environ.get("JUPYTER_TOKEN_FILE") else ""


def copy_tutorials(folder: Path) -> list[Path]:
    # A wheel carries them inside the package, and a checkout beside it.
    home = next(path for path in (_PACKAGE / "tutorials", _PACKAGE.parent / "notebooks") if path.is_dir())
    tutorials = sorted(home.glob("*.ipynb"))
    for tutorial in tutorials:
        _write_new(folder / tutorial.name, tutorial.read_bytes())
    return [folder / tutorial.name for tutorial in tutorials]


def explorer_notebook(folder: Path, source: str) -> Path:
    code = f"import workbench\n\ncheckpoint = workbench.open_checkpoint({literal(source)})\ncheckpoint"
    cells: list[dict[str, object]] = [
        {"cell_type": "code", "id": f"cell-{n}", "metadata": {}, "execution_count": None, "outputs": [], "source": text}
        for n, text in enumerate([code, "checkpoint.extras"])
    ]
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    content = json.dumps({"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}, indent=1).encode()
    paths = (folder / f"explore-{number}.ipynb" for number in itertools.count(1))
    return next(path for path in paths if _write_new(path, content))


def _checkpoint_source(text: str) -> str:
    if "://" in text:
        return text
    if not (path := as_path(text).absolute()).exists():
        raise WorkbenchError(f"There is no file or folder '{text}' to open.")
    read_checkpoint(path)  # headers only, so that a damaged file is reported here and not in a notebook
    return str(path)


def _write_new(path: Path, content: bytes) -> bool:
    try:
        with path.open("xb") as file:
            file.write(content)
    except FileExistsError:
        return False
    return True
