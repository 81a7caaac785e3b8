"""Config values in a recipe's results. A recipe is a file, so it can set numbers and reorder lists, and no more:
text in a config can name code."""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from workbench.base.errors import WorkbenchError
from workbench.integrations.configs.fields import (
    ConfigValues,
    config_of,
    fields,
    holder_of,
    is_transformers,
    set_fields,
)
from workbench.model.journal import Journal
from workbench.model.structure.tree import Tree

_SIZE = re.compile(r"dim|size|head|width|embd|inner|channel|layer|^(d|n|num)_")
_LARGEST = 1 << 40


def sizes_to_record(model: nn.Module) -> dict[str, int]:
    """The config's sizes before an edit. A config.json may leave some to be derived from others that then change."""
    present = fields(config) if is_transformers(config := config_of(model)) else {}
    return {name: size for name, size in present.items() if type(size) is int and _SIZE.search(name.rpartition(".")[2])}


def numbers_to_record(model: nn.Module) -> dict[str, Any]:
    """The config's fields that are numbers, or lists of them."""
    present = fields(config) if is_transformers(config := config_of(model)) else {}
    lists = {name: list(value) for name, value in present.items() if isinstance(value, list | tuple)}
    numbers = {name: value for name, value in present.items() if is_number(value)}
    return numbers | {name: value for name, value in lists.items() if all(map(is_numeric, value))}


def checked(data: object) -> ConfigValues:
    if not isinstance(data, dict) or not all(isinstance(values, dict) for values in data.values()):
        raise WorkbenchError("The recorded config must be listed by layer and then by field. Save the recipe again.")
    for path, values in data.items():
        for name, value in values.items():
            is_field = isinstance(name, str) and all(p.isidentifier() and p[0] != "_" for p in name.split("."))
            if not is_field or not (isinstance(value, list) or is_number(value)):
                raise WorkbenchError(
                    f"The recorded config of {path!r} has {name!r}, which is no public field with a number or a list. "
                    "Save the recipe again."
                )
    return data


def is_number(value: Any) -> bool:
    return (type(value) is int and abs(value) < _LARGEST) or (type(value) is float and 0 < value < _LARGEST)


def is_numeric(item: object) -> bool:
    """An entry of a list that is a number, or a list of numbers."""
    return all(map(is_number, item if isinstance(item, list) else [item]))


def replay(result: Mapping[str, Any], tree: Tree, journal: Journal) -> None:
    """Set what an edit recorded under "config"."""
    for path, values in checked(result.get("config", {})).items():
        module = tree.layer(path).module
        present = {} if (config := config_of(module)) is None else fields(config)
        for name, value in values.items():
            holder, last = holder_of(module, name)
            if holder is None or not _may_become(
                present[name] if name in present else getattr(holder, last, None), value
            ):
                raise WorkbenchError(
                    f"The recorded edit sets {name!r} in the config of {path!r}, which this model lacks. "
                    "Build the architecture that the edit was made on."
                )
        set_fields(module, values, journal)


def _may_become(present: Any, value: Any) -> bool:
    if isinstance(value, list):
        return isinstance(present, list | tuple) and all(is_numeric(item) or item in present for item in value)
    return type(value) is type(present) or (present is None and type(value) is int)
