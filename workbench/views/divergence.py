"""The table that `wb.compare()` returns."""

import html
from typing import Any, ClassVar

import pandas as pd

from workbench.editing.comparing.divergence import Divergence, LayerError

_FINDINGS = ("first_difference", "first_nan", "only_in_other", "summary")


class DivergenceTable(pd.DataFrame):
    """A DataFrame that shows its `summary` above its rows. What is derived from it is a plain one."""

    _metadata: ClassVar[list[str]] = list(_FINDINGS)
    summary: str

    def __repr__(self) -> str:
        return f"{self.summary}\n{super().__repr__()}"

    def _repr_html_(self) -> Any:
        table = super()._repr_html_()  # type: ignore[misc]
        return table and f'<p class="tex2jax_ignore mathjax_ignore"><b>{html.escape(self.summary)}</b></p>{table}'


def divergence_table(found: Divergence) -> DivergenceTable:
    table = DivergenceTable(pd.DataFrame(found.rows, columns=LayerError._fields).set_index("layer"))
    values = found.first_difference, found.first_nan, found.only_in_other, " ".join(found.sentences)
    for name, value in zip(_FINDINGS, values, strict=True):
        setattr(table, name, value)
        table.attrs[name] = value
    return table
