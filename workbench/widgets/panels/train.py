"""The Train tab."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

from torch.optim import Optimizer

from workbench.base.formatting import percent
from workbench.facade.methods import WorkbenchMethods
from workbench.model.structure.tree import is_within
from workbench.surgery import python_code
from workbench.training.controls import OptimizerControls, group_names
from workbench.training.watching import Sample, Watcher, Watching
from workbench.views.outline import rate_text
from workbench.widgets import blocks
from workbench.widgets.blocks import MOST_ROWS, Block
from workbench.widgets.panel import Panel, action

_POINTS, _CURVES = 200, 6
_PAUSE = 0.25  # seconds between drawings of a run
_SETTINGS = {"lr": "Rate", "momentum": "Momentum", "beta": "Beta", "weight_decay": "Weight decay"}


class TrainPanel(Panel):
    """Shows what `wb.watch` samples while a training cell runs, and edits the attached optimizer's settings."""

    title = "Train"
    position = 65

    def __init__(self, wb: WorkbenchMethods, **traits: Any) -> None:
        self._watching: Watching | None = None
        super().__init__(wb, **traits)
        self._next_drawing = 0.0
        self._watching = self.live.screen.watching
        self._watching.listeners.append(self._on_sample)

    @property
    def _watcher(self) -> Watcher | None:
        return self._watching.watcher if self._watching else None

    def _on_sample(self) -> None:
        watcher = self._watcher
        self._presume_shown()
        if time.monotonic() >= self._next_drawing or not (watcher and watcher.is_running and watcher.steps > 1):
            self.redraw()
            self._next_drawing = time.monotonic() + _PAUSE

    def on_tab_asked(self, title: str) -> None:
        self._known_hidden = self._known_hidden and title != self.title

    def retire(self, reason: str) -> None:
        if self._watching is not None and self._on_sample in self._watching.listeners:
            self._watching.listeners.remove(self._on_sample)
        self._watching = None
        super().retire(reason)

    def draw(self) -> Iterator[Block]:
        """It may be called within an optimizer's step, so it reads the samples and never the model."""
        watcher, follower = self._watcher, self.live.editor.optimizer
        is_running = watcher is not None and watcher.is_running
        yield blocks.row(
            blocks.text(repr(watcher) if watcher else "No run is being watched", "heading"),
            blocks.button("Stop watching", "stop") if is_running else None,
            blocks.button("Watch", "watch", primary=True) if follower and not is_running else None,
        )
        if watcher and watcher.samples:
            yield from self._run(watcher)
        elif is_running or follower:
            yield blocks.text(f"{'Run' if is_running else 'Click Watch and run'} your training cell.", "muted")
        else:
            yield blocks.text("To follow gradients, rates and zeros, run this before your training loop:", "muted")
            yield blocks.code("wb.watch(optimizer)")
        if follower is None:
            yield blocks.text("After wb.attach(optimizer), its settings can be edited here.", "muted")
        elif isinstance(follower.optimizer, Optimizer):
            yield from self._settings(
                OptimizerControls(follower.optimizer), follower.follows_plan(self.live.editor.context)
            )

    def _run(self, watcher: Watcher) -> Iterator[Block]:
        samples, last = _thinned(watcher.samples), watcher.samples[-1]
        norm = f"gradient {watcher.p:g}-norm"
        figures = {"step": f"{last.step:,}", norm: f"{last.gradient_norm:.3g}", "zero": percent(last.sparsity)}
        yield blocks.facts(figures | ({"highest rate": rate_text(max(last.rates.values()))} if last.rates else {}))
        if broken := [path for path, value in last.layer_norms.items() if not math.isfinite(value)]:
            yield blocks.text(f"Gradients are NaN or infinite, from the output back to '{broken[-1]}'.", "warning")
        if len(samples) > 1:
            yield from _charts(samples, norm)
        elif watcher.steps > 1:
            more = "Charts need a second sample. For one at each step, use wb.watch(optimizer, every=1)."
            yield blocks.text(f"Only step {last.step:,} has been sampled. {more}", "muted")
        picked = self.live.screen.selected_roots or [""]
        layers = [
            (path or "the model", value)
            for path, value in last.layer_norms.items()
            if any(is_within(path, root) or root.rpartition(".")[0] == path for root in picked if path or not root)
        ][-MOST_ROWS:]
        if layers:
            top = max((value for _, value in layers if math.isfinite(value)), default=0.0) or 1.0
            shares = [min(value / top, 1) if math.isfinite(value) else 1 for _, value in layers]
            texts = [f"{value:.3g}" for _, value in layers]
            yield blocks.bars([path for path, _ in layers], shares, texts=texts, label="Gradient norm of each layer")

    def _settings(self, controls: OptimizerControls, by_plan: bool) -> Iterator[Block]:
        groups, names = controls.optimizer.param_groups, group_names(controls.optimizer)
        columns = {name: controls.get(name) for name in _SETTINGS}
        columns = {name: values for name, values in columns.items() if None not in values}

        def cell(setting: str, index: int) -> Block | str:
            value = columns[setting][index] or 0.0
            if by_plan and setting in ("lr", "weight_decay"):
                return rate_text(value) if value else "0"
            return blocks.editable(value, f"{_SETTINGS[setting]} of {names[index]}", "set_setting", index, setting)

        def cell_for_all(setting: str) -> Block | str:
            if setting not in ("momentum", "beta"):
                return ""
            value = columns[setting][0] if len(set(columns[setting])) == 1 else None
            return blocks.editable(value, f"{_SETTINGS[setting]} of all groups", "set_setting", None, setting)

        rows = [[names[n], *(cell(setting, n) for setting in columns)] for n, g in enumerate(groups) if g["params"]]
        if len(rows) > 1 and any(for_all := [cell_for_all(setting) for setting in columns]):
            rows.insert(0, ["All groups", *for_all])
        yield blocks.row(
            blocks.text(type(controls.optimizer).__name__, "heading"),
            blocks.button("Reset its state", "reset", hint="Forget the moments and step counts"),
        )
        about = "As they are now." + " Rates and weight decay are set under Rates." * by_plan
        yield blocks.table(["Group", *(_SETTINGS[name] for name in columns)], rows[:MOST_ROWS], label=about)

    def _controls(self) -> OptimizerControls:
        follower = self.live.editor.optimizer
        return OptimizerControls(follower.optimizer if follower else None)  # type: ignore[arg-type]

    @action
    def set_setting(self, index: int | None, setting: str, value: float) -> str:
        self._controls().set(index, **{setting: value})
        return python_code.call("OptimizerControls(optimizer).set", [] if index is None else [index], {setting: value})

    @action
    def reset(self) -> str:
        self._controls().reset()
        return "OptimizerControls(optimizer).reset()"

    @action
    def watch(self) -> None:
        self.wb.watch()

    @action
    def stop(self) -> None:
        if self._watcher:
            self._watcher.stop()


def _thinned(samples: Sequence[Sample]) -> list[Sample]:
    """Of each stretch, the sample with the largest gradient, so that no spike is hidden."""
    size = math.ceil(len(samples) / _POINTS)
    return [max(samples[n : n + size], key=lambda each: each.gradient_norm) for n in range(0, len(samples), size)]


def _charts(samples: Sequence[Sample], norm: str) -> Iterator[Block]:
    steps = [sample.step for sample in samples]
    norms = blocks.series(norm, steps, [sample.gradient_norm for sample in samples])
    zeros = blocks.series("zero", steps, [100 * sample.sparsity for sample in samples])
    is_pruning = max(zeros["y"]) - min(zeros["y"]) >= 0.1
    yield blocks.row(
        blocks.lines([norms], x_label="step", y_label=norm.capitalize(), log=True),
        blocks.lines([zeros], x_label="step", y_label="Zeros, in percent") if is_pruning else None,
    )
    yield blocks.lines(_rate_curves(samples), x_label="step", y_label="Learning rate")


def _rate_curves(samples: Sequence[Sample]) -> list[Block]:
    """Curves that coincide are drawn once. Of many, some from the lowest to the highest stand for all."""
    curves: dict[tuple[float | None, ...], str] = {}
    for name in dict.fromkeys(name for sample in samples for name in sample.rates):
        curves.setdefault(tuple(sample.rates.get(name) for sample in samples), name)
    ranked = sorted(curves, key=lambda rates: -max(rate or 0 for rate in rates))
    shown = dict.fromkeys(ranked[round(n * (len(ranked) - 1) / (_CURVES - 1))] for n in range(_CURVES) if ranked)
    steps = [sample.step for sample in samples]
    return [blocks.series(curves[rates], steps, [math.nan if r is None else r for r in rates]) for rates in shown]
