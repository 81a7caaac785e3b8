"""The Slim tab."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import traitlets

from workbench.analysis.channels.analysis import Analysis
from workbench.analysis.channels.grouping import KINDS, CoupledGroup
from workbench.analysis.channels.planning import groups_for
from workbench.analysis.channels.ranking import Ranking, is_ranked, rank
from workbench.analysis.channels.scores import Scores, magnitudes
from workbench.analysis.channels.uniform import UniformWidths
from workbench.analysis.measure.calibration_data import calibration_of, require_calibration
from workbench.analysis.measure.latency import Timing, time_beside
from workbench.analysis.measure.stand_ins import example_batch
from workbench.base.errors import WorkbenchError
from workbench.base.formatting import counted, saving, short_number
from workbench.integrations.configs import configured
from workbench.model.journal import Journal
from workbench.model.running.observing import observing
from workbench.model.running.snapshot import Snapshot
from workbench.surgery.edit import perform
from workbench.surgery.repair.repairer import Repairer
from workbench.surgery.report import Report
from workbench.surgery.slimming.edit import Slim
from workbench.views.channel_map import ChannelMap, is_quick
from workbench.views.slim_preview import AMOUNTS, STEP, SliderStop, preview, ranked_bars
from workbench.widgets import blocks
from workbench.widgets.blocks import MOST_ROWS, Block, Following
from workbench.widgets.measured import Measured
from workbench.widgets.needs import needs
from workbench.widgets.panel import Panel, action

# Within both, units are ranked on the calibration data with no click. The second counts multiply-adds over all of it.
_QUICK_PARAMETERS, _QUICK_COST = 1_000_000, 2_000_000_000
_FIXED = "The config has no field for these widths alone. Most have one width for all blocks."


class SlimPanel(Panel):
    """Removes channels, heads and blocks of what is picked.

    `amount`, `scope`, `only`, `multiple_of`, `inexact`, `repair` and `uniform` are the options of `wb.slim`. `group`
    names the group whose scores are drawn.
    """

    title = "Slim"
    tab_group = "Compress"
    position = 45
    previewed = ("amount",)
    amount = traitlets.Float(0.25, min=0, max=1).tag(sync=True)
    scope = traitlets.Unicode("group").tag(sync=True)
    only = traitlets.Unicode("").tag(sync=True)
    multiple_of = traitlets.Int(1, min=1).tag(sync=True)
    inexact = traitlets.Bool(False).tag(sync=True)
    repair = traitlets.Bool(True).tag(sync=True)
    uniform = traitlets.Bool(False).tag(sync=True)
    group = traitlets.Unicode("").tag(sync=True)

    _timings: tuple[Hashable, dict[float, Timing]] = (None, {})  # for one model and form, by amount
    _costs: Measured[tuple[list[str], dict[str, Scores]]] | None = None  # the groups asked about, and their costs

    @traitlets.observe("amount")
    def _amount_changed(self, change: object) -> None:
        if self.amount not in AMOUNTS:  # from Python: the browser has no preview between the slider's stops
            self._form_changed(change)

    def draw(self) -> Iterator[Block | None]:
        channel_map = ChannelMap.of(self.outline)
        if missing := needs(self, "Following channels", inputs=True):
            yield self.heading()
            yield missing
            yield blocks.row(self._remove_button())
        elif channel_map.is_traced or is_quick(self.outline):
            yield from self._groups(channel_map.analysis(self.outline, check=True))
            self.live.highlight_coupled()
        else:
            yield self.heading()
            yield blocks.text("Following the channels of a model this large takes a few runs of it.", "muted")
            yield blocks.row(blocks.button("Find channel groups", "find", primary=True), self._remove_button())

    def _candidates(self, analysis: Analysis) -> tuple[list[CoupledGroup], ...]:
        """The groups of the pick, those of them that the form asks for, and those that can be cut."""
        picked = groups_for(analysis, self.outline.tree, self.selection._spec)
        wanted = [group for group in picked if self.only in ("", group.kind)]
        return picked, wanted, [group for group in wanted if not group.lock and (self.inexact or not group.inexact)]

    def _expressible(
        self, analysis: Analysis, allowed: list[CoupledGroup]
    ) -> tuple[list[CoupledGroup], UniformWidths | None]:
        """Those of the groups that `uniform` lets change, and the widths that it holds them to."""
        if not (self.uniform and allowed):
            return allowed, None
        widths = ChannelMap.of(self.outline).uniform_widths(analysis, allowed)
        return [group for group in allowed if group not in widths.fixed], widths

    def _groups(self, analysis: Analysis) -> Iterator[Block | None]:
        picked, wanted, able = self._candidates(analysis)
        try:
            allowed, widths = self._expressible(analysis, able)
        except WorkbenchError as refusal:  # the form stays, to take the option back
            yield from (self.heading(), self._form(picked, []), blocks.text(str(refusal), "warning"))
            return
        yield self.heading(f"{counted(len(allowed), 'channel group')} to cut")
        positions: list[SliderStop] = []
        if allowed:
            ranking, by_damage = self._ranking(analysis, allowed)
            if ranking.note or self.scope == "group":  # there the widths do not depend on the ranking
                options = {"scope": self.scope, "multiple_of": self.multiple_of, "by_damage": by_damage}
                amounts = sorted({*AMOUNTS, self.amount} - {1})
                positions = preview(analysis, ranking.scores, amounts, widths=widths, **options)
                yield self._figures(analysis, positions)
            if ranking.note:
                yield self._scores(ranking, positions)
            else:
                unknown = "Which units go" if positions else "What a global cut leaves"
                yield blocks.text(f"{unknown} is known once the model has run on the data.", "muted")
                yield blocks.row(blocks.button("Rank units", "find"))
            yield blocks.slider("amount", "Amount", 0, AMOUNTS[-1], STEP)
        else:
            yield blocks.text(_FIXED if able else _why_none(wanted), "muted")
        yield self._form(picked, allowed)
        yield blocks.row(
            blocks.button("Apply", "apply", primary=True, disabled=not allowed),
            blocks.button("Measure latency", "measure", disabled=not allowed, hint="Time this cut without keeping it"),
            self._remove_button(),
        )
        if positions:
            yield _widths(allowed[:MOST_ROWS], positions)
        if allowed and (missing := needs(self, "Repairing the cut, which keeps far more quality,", calibration=True)):
            yield blocks.details("Repair the cut", missing)
        if left := [group for group in wanted if group not in set(allowed)]:
            reasons = {g: _FIXED if g in able else g.lock or f"inexact: {g.inexact}" for g in left[:MOST_ROWS]}
            rows = [[group.name, blocks.text(reason, "muted")] for group, reason in reasons.items()]
            table = blocks.table(["Group", "Why"], rows, label="Groups left alone", left=2)
            yield blocks.details(f"{counted(len(left), 'group')} left alone", table)

    def _figures(self, analysis: Analysis, positions: list[SliderStop]) -> Block:
        parameters, multiply_adds = analysis.totals()
        timings = self._known_timings()
        return blocks.facts(
            {
                f"of {short_number(parameters)} parameters": _each(
                    positions, lambda p: _left(p.parameters, parameters)
                ),
                f"of {short_number(multiply_adds)} multiply-adds": _each(
                    positions, lambda p: _left(p.multiply_adds, multiply_adds)
                ),
                "latency": _each(positions, lambda p: _change(timings[p.amount]) if p.amount in timings else "–"),
            }
        )

    def _ranking(self, analysis: Analysis, allowed: list[CoupledGroup]) -> tuple[Ranking, list[CoupledGroup]]:
        """The one that Apply would use, and the groups that it ranks by damage. A mere stand-in has no note."""
        context = self.outline.context
        is_meta = any(parameter.is_meta for parameter in context.model.parameters())
        if not self._repairs() and (is_meta or is_quick(self.outline) or is_ranked(context)):
            return rank(analysis, allowed, context), []
        scores = magnitudes(analysis, allowed)
        if self._repairs() and self._known_costs(allowed) is None and self._is_quick_to_cost():
            self._measure_costs(analysis, allowed)
        if not self._repairs() or (costs := self._known_costs(allowed)) is None:
            return Ranking(scores, (), ""), []
        return Ranking(scores | costs, (), "Ranked by the effect on the output."), list(costs)

    def _known_costs(self, allowed: list[CoupledGroup]) -> dict[CoupledGroup, Scores] | None:
        if self._costs is None or self._costs.problem or self._costs.value[0] != [group.name for group in allowed]:
            return None
        return {group: self._costs.value[1][group.name] for group in allowed if group.name in self._costs.value[1]}

    def _is_quick_to_cost(self) -> bool:
        outline, calibration = self.outline, calibration_of(self.outline.context)
        if calibration is None or calibration.is_distributed or outline.trace is None:
            return False
        runs = sum(batch.elements for batch in calibration.batches) / example_batch(outline.context, "").elements
        return outline.parameters[0] <= _QUICK_PARAMETERS and runs * outline.trace.multiply_adds[""] <= _QUICK_COST

    def _measure_costs(self, analysis: Analysis, allowed: list[CoupledGroup]) -> None:
        context = self.outline.context
        with self.live.editor.lock, observing(context.model):
            costs = Repairer(analysis, allowed, require_calibration(context, "Repair"), []).unit_costs()
        by_name = {group.name: own for group, own in costs.items()}  # a group would keep the model alive
        self._costs = Measured(self, ([group.name for group in allowed], by_name), "Rank units", pick=False)

    def _scores(self, ranking: Ranking, positions: list[SliderStop]) -> Block:
        scores = ranking.scores
        group = next((each for each in scores if each.name == self.group), next(iter(scores)))
        what = f"{group.name}: its {group.size:,} {group.kind}. {ranking.note}"
        if not scores[group].any():
            return blocks.text(f"{group.name} has no weights to rank.", "muted")
        marked = _each(positions, lambda p: ranked_bars(scores[group], p.removal[group]))
        label = f"{what} Orange would be removed."
        return blocks.histogram(ranked_bars(scores[group]), 0, group.size, marked=marked, label=label) | {"units": True}

    def _form(self, picked: list[CoupledGroup], allowed: list[CoupledGroup]) -> Block:
        kinds = [kind for kind in KINDS if kind == self.only or any(g.kind == kind and not g.lock for g in picked)]
        names = [group.name for group in allowed[:MOST_ROWS]]
        shown = {self.group if self.group not in names else names[0]: names[0]} if names else {}
        return blocks.row(
            blocks.choice("scope", "Scope", {"group": "each group", "global": "global"}),
            blocks.choice("only", "Cut", {"": "every kind", **{kind: kind for kind in kinds}}),
            blocks.choice("multiple_of", "Multiple of", sorted({1, 8, 16, 32, 64, self.multiple_of})),
            blocks.choice("group", "Scores of", shown | {name: name for name in names[1:]}) if names[1:] else None,
            blocks.checkbox("inexact", "Inexact cuts too") if any(g.inexact and not g.lock for g in picked) else None,
            blocks.checkbox("repair", "Repair on calibration data") if calibration_of(self.outline.context) else None,
            blocks.checkbox("uniform", "Only widths that the config holds") if configured(self.outline.tree) else None,
        )

    def _remove_button(self) -> Block:
        hint = "Take the picked blocks out whole"
        return blocks.button("Remove blocks", "remove", disabled=self.selection.roots == [""], hint=hint)

    def _repairs(self) -> bool:
        return self.repair and calibration_of(self.outline.context) is not None

    def _options(self) -> dict[str, Any]:
        options = {"scope": self.scope, "only": self.only or None, "multiple_of": self.multiple_of}
        return options | {"inexact": self.inexact, "repair": self._repairs(), "uniform": self.uniform}

    def _known_timings(self) -> dict[float, Timing]:
        if self._timings[0] != (key := (self._context(), self._options())):
            self._timings = key, {}
        return self._timings[1]

    @action
    def find(self) -> None:
        was_traced = ChannelMap.of(self.outline).is_traced
        analysis = ChannelMap.of(self.outline).analysis(self.outline, check=True)
        if not self._repairs():
            rank(analysis, [], self.outline.context)
        elif was_traced and (allowed := self._expressible(analysis, self._candidates(analysis)[2])[0]):
            self._measure_costs(analysis, allowed)

    @action
    def apply(self) -> Report:
        return self._timed(lambda: self.wb.slim(self.target, self.amount, **self._options()))

    @action
    def remove(self) -> Report:
        report = self._timed(lambda: self.wb.remove(self.wb.selection))
        self.wb.selection = None  # the next block has taken the name
        return report

    @action
    def measure(self) -> str:
        context, options = self.outline.context, self._options()
        if any(parameter.is_meta for parameter in context.model.parameters()):
            raise WorkbenchError("A model on the meta device computes nothing, so it cannot be timed.")
        if self.scope == "group":  # repair would leave the same widths, and takes far longer
            options["repair"] = False
        before, journal = Snapshot(context.model, faithful=True), Journal(context.model)
        with self.live.editor.lock, journal.trial():
            perform(Slim(self.target, self.amount, **options), context, journal, check=False, measure=False)
            timing = time_beside(before, Snapshot(context.model, faithful=True), context.require_example("Timing"))
        self._known_timings()[self.amount] = timing
        return f"{_verdict(timing)} The model is as it was."

    def _timed(self, edit: Callable[[], Report]) -> Report:
        context = self.outline.context
        if not is_quick(self.outline) or any(parameter.is_meta for parameter in context.model.parameters()):
            return edit()
        before = Snapshot(context.model, faithful=True)
        report = edit()
        if report.changed:
            timing = time_beside(before, Snapshot(context.model, faithful=True), context.require_example("Timing"))
            report.notes.insert(0, _verdict(timing))
        return report


def _each(positions: list[SliderStop], value: Callable[[SliderStop], Any]) -> Following:
    return blocks.following("amount", [position.amount for position in positions], map(value, positions))


def _widths(groups: list[CoupledGroup], positions: list[SliderStop]) -> Block:
    def left(position: SliderStop) -> list[tuple[int, int]]:
        return [(group.size, group.size - len(position.removal[group])) for group in groups]

    return blocks.bars(
        [group.name for group in groups],
        [1.0] * len(groups),
        after=_each(positions, lambda p: [round(after / now, 3) for now, after in left(p)]),
        texts=_each(positions, lambda p: [f"{now:,} → {after:,}" for now, after in left(p)]),
        label="Units now, and after",
    )


def _why_none(groups: list[CoupledGroup]) -> str:
    if not groups:
        return "This makes no channels of that kind. Pick a layer with weights, or a block."
    if waiting := [group for group in groups if not group.lock]:
        return f"{waiting[0].name} needs “Inexact cuts too”: {waiting[0].inexact}, so removing is not zeroing."
    return f"{groups[0].name} is locked: {groups[0].lock}."


def _left(after: int, before: int) -> str:
    return short_number(after) + saving(before, after)


def _change(timing: Timing) -> str:
    scale, unit = (1, "s") if max(timing) >= 1 else (1e3, "ms")
    return f"{timing.before * scale:.3g} → {timing.after * scale:.3g} {unit}"


def _verdict(timing: Timing) -> str:
    return f"Latency on the example inputs: {_change(timing)}, about {1 / timing.share:.2f}× the speed."
