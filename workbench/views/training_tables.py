"""pandas tables of what trains, and of what that costs."""

import math
from collections.abc import Mapping

import pandas as pd

from workbench.training.memory import StepMemory
from workbench.training.updates import LayerUpdate


def update_table(layers: Mapping[str, LayerUpdate]) -> pd.DataFrame:
    return pd.DataFrame(layers.values(), index=pd.Index(list(layers), name="layer"), columns=LayerUpdate._fields)


def memory_table(choices: Mapping[str, StepMemory]) -> pd.DataFrame:
    """`saved` is against the first row."""
    rows = [[math.nan if size is None else size for size in (*each, each.total)] for each in choices.values()]
    table = pd.DataFrame(rows, index=list(choices), columns=[*StepMemory._fields, "total"])
    return table.assign(saved=table["total"].iloc[0] - table["total"])
