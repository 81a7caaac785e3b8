"""Libraries that come with an extra of this package."""

import importlib
from typing import Any

from workbench.base.errors import WorkbenchError


def install_advice(extra: str) -> str:
    return f"Run: pip install 'model-surgery-workbench[{extra}]'"


def optional_module(name: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise WorkbenchError(f"{purpose} needs the {name!r} package. {install_advice(extra)}") from error
