"""The edit that moves all rates by one factor."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from workbench.base import arguments
from workbench.base.errors import WorkbenchError
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.surgery.edit import Edit
from workbench.surgery.rates.adopting import adopt
from workbench.surgery.report import Report


@dataclasses.dataclass(frozen=True, eq=False)
class ScaleRates(Edit):
    """It chooses no grouping, so an attached optimizer that has groups of its own keeps them."""

    kind = "scale_rates"
    changes_rates = True
    positional = ()
    to: float

    def resolve(self, context: ModelContext) -> Self:
        to = arguments.number("to", self.to)
        if not to or not context.rates.lr:
            raise WorkbenchError("A base rate of 0 has no ratio to the other rates. Use set_rates(lr).")
        return dataclasses.replace(self, to=to)

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        plan = context.rates
        factor = self.to / plan.lr

        def scaled(values: Mapping[str, Any]) -> Mapping[str, Any]:
            """To 12 digits, so that a rate that was typed still reads well."""
            return {**values, "lr": float(f"{values['lr'] * factor:.12g}")} if "lr" in values else values

        plan = dataclasses.replace(
            plan,
            lr=self.to,
            scale=plan.scale * factor,
            parts=tuple(dataclasses.replace(each, settings=scaled(each.settings)) for each in plan.parts),
            picked=tuple(dataclasses.replace(each, options=scaled(each.options)) for each in plan.picked),
            overrides=tuple(dataclasses.replace(each, options=scaled(each.options)) for each in plan.overrides),
            lent=tuple(dataclasses.replace(each, options=scaled(each.options)) for each in plan.lent),
        )
        report = adopt(plan, context, journal, [])
        if factor != 1:
            report.summary = f"The base rate is {self.to:.3g}. Every group's rate was multiplied by {factor:.3g}."
        return report
