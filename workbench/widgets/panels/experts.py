"""Each expert's share of the tokens, by layer, and the cut that removes the least useful."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import traitlets

from workbench.analysis.experts import choosing
from workbench.analysis.experts.choosing import ExpertRemoval
from workbench.analysis.experts.finding import Mixture, find_mixtures
from workbench.analysis.experts.ranking import ExpertRanking, rank_with_shares
from workbench.analysis.experts.routing import Limits
from workbench.analysis.experts.survey import Survey, why_no_experts
from workbench.base.errors import WorkbenchError
from workbench.base.formatting import counted, percent
from workbench.surgery.report import Report
from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.measured import Measured
from workbench.widgets.needs import needs
from workbench.widgets.panel import Panel, action

_MEASURE = "Measure routing"
_IN_VIEW = 12  # columns of the table, beyond which a picture gives the overview


class _Routing(NamedTuple):
    ranking: ExpertRanking
    limits: dict[Mixture, Limits]

    @property
    def rows(self) -> list[Mixture]:
        return list(self.ranking.usage)


class ExpertsPanel(Panel):
    """`amount` is that of `wb.slim(only="experts")`. Once a cell is clicked, `indices` has the experts to remove."""

    title = "Experts"
    tab_group = "Compress"
    position = 48
    amount = traitlets.Float(0.25, min=0, max=1).tag(sync=True)
    indices = traitlets.Dict().tag(sync=True)

    _routing: Measured[_Routing] | None = None

    @traitlets.observe("amount")
    def _amount_changed(self, change: object) -> None:
        self.indices = {}

    def draw(self) -> Iterator[Block | None]:
        yield self.heading("which experts the tokens go to")
        if missing := needs(self, "Following the routers", inputs=True):
            yield missing
            return
        if not find_mixtures(self.live.editor.context.weights(self.outline.tree)):
            yield blocks.text(why_no_experts([], self.outline.tree), "muted")
            return
        kept = self._routing
        if kept is None or kept.problem:
            yield kept.warning() if kept else blocks.text("Measuring runs the model, and leaves it as it was.", "muted")
            yield blocks.row(blocks.button(_MEASURE, "measure", primary=True))
            return
        routing = kept.value
        try:
            removal, problem = self._removal(routing), ""
            for mixture, gone in removal.items():
                choosing.given_experts(mixture, routing.limits[mixture], gone)
        except WorkbenchError as error:
            removal, problem = self._removal(routing) if self.indices else {}, str(error)
        yield blocks.slider("amount", "Amount", 0, 0.95, 0.005)
        yield blocks.row(
            blocks.button("Apply", "apply", primary=True, disabled=bool(problem) or not any(removal.values())),
            blocks.button("Clear clicks", "clear", disabled=not self.indices),
            None if problem else blocks.text(_plan(routing, removal)),
        )
        yield blocks.text(problem, "warning") if problem else None
        yield blocks.text(f"{routing.ranking.note} Click an expert to remove or keep it.", "muted")
        if locked := [[each.name, each.lock] for each in routing.rows if each.lock]:
            yield blocks.details("Why rows are locked", blocks.table(["Layer", "Reason"], locked, label="", left=2))
        if missing := needs(self, "Ranking on your own data", calibration=True):
            yield blocks.details("Rank on more data", missing)
        yield from _maps(routing, removal)

    def _removal(self, routing: _Routing) -> ExpertRemoval:
        removal = {}
        for each in (each for each in routing.rows if not each.lock):
            if self.indices:
                removal[each] = list(self.indices.get(each.name, ()))
            else:
                count = choosing.count_to_remove(each, limits := routing.limits[each], self.amount)
                removal[each] = choosing.lowest_experts(routing.ranking.scores[each], limits, count)
        return removal

    def _current(self) -> _Routing:
        if self._routing is None:
            raise WorkbenchError(f"Nothing has been measured yet. Click “{_MEASURE}” first.")
        return self._routing.current()

    def retire(self, reason: str) -> None:
        super().retire(reason)
        self._routing = None  # it holds the model's layers

    @action
    def measure(self) -> None:
        survey = Survey.of(self.live.editor.context, self.target)
        self._routing = Measured(self, _Routing(rank_with_shares(survey), survey.limits), _MEASURE)
        self.indices = {}

    @action
    def toggle(self, row: int, expert: int) -> None:
        routing = self._current()
        try:
            indices = {each.name: gone for each, gone in self._removal(routing).items()}
        except WorkbenchError:  # the amount is too large, so nothing is marked
            indices = {}
        name = routing.rows[row].name
        self.indices = indices | {name: sorted({*indices.get(name, ())} ^ {expert})}

    @action
    def clear(self) -> None:
        self.indices = {}

    @action
    def apply(self) -> Report:
        self._current()
        indices = {name: gone for name, gone in self.indices.items() if gone}
        if self.indices:
            report = self.wb.slim(only="experts", indices=indices)
        else:
            report = self.wb.slim(self.target, self.amount, only="experts")
        self._routing, self.indices = None, {}
        return report


def _plan(routing: _Routing, removal: ExpertRemoval) -> str:
    count, total = sum(map(len, removal.values())), sum(each.size for each in routing.rows)
    shares = {each: np.nan_to_num(usage.shares) for each, usage in routing.ranking.usage.items()}
    moved = sum(shares[each][gone].sum() for each, gone in removal.items())
    whole = sum(each.sum() for each in shares.values()) or 1
    return f"Removes {count:,} of {counted(total, 'expert')}, which get {percent(moved / whole)} of the routing."


def _maps(routing: _Routing, removal: ExpertRemoval) -> Iterator[Block]:
    rows, usage = routing.rows, routing.ranking.usage
    width = max(each.size for each in rows)
    shares = np.array([np.pad(usage[e].shares, (0, width - e.size), constant_values=np.nan) for e in rows])
    shades = np.nan_to_num(shares) / (np.nan_to_num(shares).max() or 1)
    if width > _IN_VIEW:
        yield blocks.image(shades, label="All layers, downwards, and all experts. A stronger color is more tokens.")
    pattern, names = _short_names([each.name for each in rows])
    yield blocks.heat_map(
        names,
        [str(expert) for expert in range(width)],
        [
            [None if each.lock or expert >= each.size else shade for expert, shade in enumerate(own)]
            for each, own in zip(rows, shades.tolist(), strict=True)
        ],
        [["–" if np.isnan(share) else percent(share) for share in own] for own in shares.tolist()],
        label=f"Each expert's share of the tokens{f', in {pattern}' if pattern else ''}. Those in a frame go.",
        chosen=[(row, expert) for row, each in enumerate(rows) for expert in removal.get(each, ())],
        action="toggle",
    )


def _short_names(names: list[str]) -> tuple[str, list[str]]:
    """Names that differ in one part become that part, as in 'layers.*.mlp' with '0' and '1'."""
    parts = [name.split(".") for name in names]
    columns = list(zip(*parts, strict=True)) if len(set(map(len, parts))) == 1 else []
    varying = [column for column in columns if len(set(column)) > 1]
    if len(varying) != 1 or len(columns) == 1:
        return "", names
    return ".".join("*" if column is varying[0] else column[0] for column in columns), list(varying[0])
