"""The Train tool."""

import json
import time
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer

from workbench.analysis.measure.calibration_data import calibration_of
from workbench.base import arguments
from workbench.base.errors import WorkbenchError
from workbench.base.formatting import percent
from workbench.facade.methods import WorkbenchMethods
from workbench.facade.watched_run import WatchedRun
from workbench.model.structure.scopes import Scope
from workbench.surgery import python_code
from workbench.surgery.rates.groups import build_groups
from workbench.surgery.rates.options import options_of
from workbench.training import schedulers
from workbench.training.controls import OptimizerControls, as_option, group_names
from workbench.training.optimizer_follower import OptimizerFollower
from workbench.training.optimizers import optimizer_labels
from workbench.training.watching import Watcher, rates_by_group
from workbench.views.outline import rate_text
from workbench.widgets import blocks
from workbench.widgets.blocks import MOST_ROWS, Block
from workbench.widgets.needs import needs
from workbench.widgets.panel import Panel, action
from workbench.widgets.panels.rates.table import set_row
from workbench.widgets.panels.train.charts import layer_table, layer_warnings, run_charts
from workbench.widgets.steering import steered_table

_PAUSE = 0.25  # seconds between drawings of a run
_SETTINGS = {"lr": "Rate", "momentum": "Momentum", "beta": "Beta", "weight_decay": "Weight decay"}


class TrainPanel(Panel):
    """Shows what `wb.watch` samples while a training cell runs, and edits the optimizer's settings."""

    title = "Train"
    tab_group = "Train"
    position = 65
    steers = True

    def __init__(self, wb: WorkbenchMethods, **traits: Any) -> None:
        self._run: WatchedRun | None = None
        super().__init__(wb, **traits)
        self._next_drawing = 0.0
        self._run = self.live.screen.watching
        self._run.listeners.append(self._on_sample)

    @property
    def _watcher(self) -> Watcher | None:
        return self._run.watcher if self._run else None

    def _on_sample(self) -> None:
        watcher = self._watcher
        self._presume_shown()
        if time.monotonic() >= self._next_drawing or not (watcher and watcher.is_running and watcher.steps > 1):
            self.redraw()
            self._next_drawing = time.monotonic() + _PAUSE

    def on_tab_asked(self, title: str) -> None:
        self._known_hidden = self._known_hidden and title != self.title

    def retire(self, reason: str) -> None:
        if self._run is not None and self._on_sample in self._run.listeners:
            self._run.listeners.remove(self._on_sample)
        self._run = None
        super().retire(reason)

    def draw(self) -> Iterator[Block | None]:
        """It may be called within an optimizer's step, so it reads the samples and never the model."""
        run = self.live.screen.watching
        watcher, optimizers = run.watcher, run.optimizers
        is_running = watcher is not None and watcher.is_running
        heading = f"Paused after step {watcher.steps:,}" if watcher and run.is_paused else repr(watcher)
        yield blocks.row(
            blocks.text(heading if watcher else "No run is being watched", "heading"),
            blocks.button("Resume" if run.is_paused else "Pause", "pause", not run.is_paused, primary=run.is_paused)
            if self.live.is_looping
            else None,
            blocks.button("Stop watching", "stop") if is_running else None,
            blocks.button("Watch", "watch", primary=True) if optimizers and not is_running else None,
        )
        # The settings come before all that grows during a run, so that they stay under the pointer.
        yield blocks.stack(*(self._settings(optimizers, number) for number in range(len(optimizers))))
        if watcher and watcher.samples:
            yield self._figures(watcher)
        elif optimizers:
            yield blocks.text(f"{'Run' if is_running else 'Click Watch and run'} your training cell.", "muted")
        else:
            yield blocks.text("To follow gradients, rates and zeros, run this before your training loop:", "muted")
            yield blocks.code("watcher = wb.watch(optimizer)")
        yield from layer_warnings(run.layers)
        if watcher and watcher.samples:
            yield from self._charts(watcher)
        yield layer_table(run.layers, self.live.screen.selected_roots or [""], run.layers_source)
        hint, labels = "Forget the moments and step counts", enumerate(optimizer_labels(optimizers))
        yield blocks.row(*(blocks.button(f"Reset the state of {label}", "reset", n, hint=hint) for n, label in labels))
        if not self.live.is_looping:
            missing = needs(self, "A trial", loss=True)
            about = "See each layer's gradient and update. Everything is put back."
            trial = blocks.button("Try a few steps", "try_steps", disabled=bool(missing), hint=about)
            yield blocks.details("See what trains, before you train", missing, trial) if missing else blocks.row(trial)

    def _figures(self, watcher: Watcher) -> Block:
        last, norm = watcher.samples[-1], f"gradient {watcher.p:g}-norm"
        figures = {"step": f"{watcher.steps:,}", norm: f"{last.gradient_norm:.3g}", "zero": percent(last.sparsity)}
        rates = rates_by_group(watcher.optimizers) if watcher.is_running else last.rates
        return blocks.facts(figures | ({"highest rate": rate_text(max(rates.values()))} if rates else {}))

    def _charts(self, watcher: Watcher) -> Iterator[Block | None]:
        if len(watcher.samples) > 1:
            yield from run_charts(watcher)
        elif watcher.steps > 1:
            more = "Charts need a second sample. For one at each step, use wb.watch(optimizer, every=1)."
            yield blocks.text(f"Only step {watcher.samples[-1].step:,} has been sampled. {more}", "muted")
        yield steered_table(watcher)

    def _settings(self, optimizers: list[Optimizer], number: int) -> Block:
        optimizer, label = optimizers[number], optimizer_labels(optimizers)[number]
        groups, names = optimizer.param_groups, group_names(optimizer)
        columns = {name: OptimizerControls(optimizer).get(name) for name in _SETTINGS}
        columns = {name: values for name, values in columns.items() if None not in values}
        within = f" in {label}" if len(optimizers) > 1 else ""

        def cell(setting: str, index: int | None, value: float | None) -> Block:
            about = f"{_SETTINGS[setting]} of {'all groups' if index is None else names[index]}{within}"
            return blocks.editable(
                value, about, "set_setting", number, None if index is None else names[index], setting
            )

        def cell_for_all(setting: str) -> Block | str:
            common = columns[setting][0] if len(set(columns[setting])) == 1 else None
            return cell(setting, None, common) if setting in ("momentum", "beta") else ""

        rows = [
            [names[n], *(cell(setting, n, values[n]) for setting, values in columns.items())]
            for n, group in enumerate(groups)
            if group["params"]
        ]
        if len(rows) > 1 and any(for_all := [cell_for_all(setting) for setting in columns]):
            rows.insert(0, ["All groups", *for_all])
        return blocks.table(
            ["Group", *map(_SETTINGS.__getitem__, columns)], rows[:MOST_ROWS], label=f"{label}, as it is now"
        )

    def _optimizer(self, number: int) -> tuple[Optimizer, str]:
        """With its name in code."""
        optimizers = self.live.screen.watching.optimizers
        if number >= len(optimizers):
            raise WorkbenchError("That optimizer is no longer watched or attached.")
        return optimizers[number], f"optimizers[{number}]" if len(optimizers) > 1 else "optimizer"

    @action
    def set_setting(self, number: int, name: str | None, setting: str, value: float) -> str:
        """A rate is the one for the next step. A schedule carries on from it."""
        (optimizer, variable), editor = self._optimizer(number), self.live.editor
        names, controls = group_names(optimizer), OptimizerControls(optimizer)
        if name is not None and name not in names:
            raise WorkbenchError(f"The group {name!r} is gone, so nothing was done. Look, and try again.")
        index = None if name is None else names.index(name)
        if setting in ("momentum", "beta") and arguments.number(setting, value) >= 1:
            raise WorkbenchError(f"{setting} must be below 1, but it is {value:g}.")
        holder = next((each for each in editor.optimizers if each.optimizer is optimizer), None)
        if holder and holder.follows_plan(editor.context):
            planned = {group.name for group in self.outline.groups}
            if index is None and setting in ("momentum", "beta"):
                return self._set_for_all(holder, setting, value)
            if index is not None and name in planned:
                return self._set_in_plan(holder, index, setting, value)
        controls.set(index, **{setting: value})
        if holder and not any(each.follows_plan(editor.context) for each in editor.optimizers):
            editor.context.rates = editor.optimizers.lending(editor.context.rates, editor.context.tree())
            editor.announce()
        given = [] if index is None else [index]
        call = python_code.call(f"OptimizerControls({variable}).set", given, {setting: value})
        self.live.screen.watching.record(call)
        return call

    def _set_in_plan(self, holder: OptimizerFollower, index: int, setting: str, value: float) -> str:
        """As a step of undo, which stays with the parameters when they are regrouped."""
        controls, group = OptimizerControls(holder.optimizer), holder.optimizer.param_groups[index]
        members, values = set(map(id, group["params"])), {setting: value}
        if setting == "lr" and (now := float(group["lr"])):
            values = {"lr": float(f"{value * schedulers.base_rate(group) / now:.12g}")}
        elif setting in ("momentum", "beta"):  # under the optimizer's own name for it
            values = as_option(group, setting, value)
        code = set_row(self, group["name"], holder, values).code
        for place, each in enumerate(holder.optimizer.param_groups):
            if members & set(map(id, each["params"])) and controls.get(setting, place) != [value]:
                controls.set(place, **{setting: value})  # rounding, or a schedule with a floor
        return code

    def _set_for_all(self, holder: OptimizerFollower, setting: str, value: float) -> str:
        """As a rule, which also serves later groups, and for each group that the rule does not reach."""
        optimizer, editor = holder.optimizer, self.live.editor
        groups = [group for group in optimizer.param_groups if group["params"]]
        wanted = {id(each): as_option(group, setting, value) for group in groups for each in group["params"]}
        common = as_option(groups[0], setting, value)
        target = None
        if common.keys() & options_of([each.optimizer for each in editor.optimizers if each is not holder]).keys():
            held = [name for name, each in self.outline.tree.parameters.items() if id(each) in wanted]
            target = [*map(json.loads, holder.targets)] or Scope.of(self.outline.tree, held).names
        with self.wb.transaction():
            codes = [self.wb.set_rates(target=target, **common).code]
            for group, owner in editor.optimizers.shares(build_groups(self.outline.tree, editor.context.rates)):
                values = wanted.get(id(next(iter(group.parameters.values()))), common)
                if owner is holder and not values.items() <= group.options.items():
                    codes.append(set_row(self, group.name, holder, values).code)
        OptimizerControls(optimizer).set(None, **{setting: value})  # also a group from outside the model
        return "\n".join(codes)

    @action
    def reset(self, number: int) -> str:
        optimizer, variable = self._optimizer(number)
        OptimizerControls(optimizer).reset()
        self.live.screen.watching.record(code := f"OptimizerControls({variable}).reset()")
        return code

    @action
    def pause(self, is_paused: bool) -> None:
        self.live.screen.watching.pause(is_paused)

    @action
    def try_steps(self) -> None:
        if (data := calibration_of(self.live.editor.context)) is None or data.loss is None:
            raise WorkbenchError("A trial needs batches and a loss. Use wb.calibrate(batches, loss=fn).")
        self.wb.layer_updates([each.whole for each in data.batches], loss=data.loss)

    @action
    def watch(self) -> None:
        self.wb.watch(self.live.screen.watching.optimizers)

    @action
    def stop(self) -> None:
        if self._watcher:
            self._watcher.stop()
