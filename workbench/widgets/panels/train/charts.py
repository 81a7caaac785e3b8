"""The Train tool's pictures of a run, and of its layers."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence

from workbench.base.formatting import counted, figure
from workbench.model.structure.tree import is_within
from workbench.training.updates import LayerUpdate
from workbench.training.watching import Sample, Watcher
from workbench.widgets import blocks
from workbench.widgets.blocks import MOST_ROWS, Block

_POINTS, _CURVES, _MARKS = 200, 6, 40


def run_charts(watcher: Watcher) -> Iterator[Block]:
    norm = f"gradient {watcher.p:g}-norm"
    marks = [(each.step, each.code) for each in watcher.steered[-_MARKS:] if each.step <= watcher.steps]
    samples = _thinned(watcher.samples, {step for step, _ in marks})
    steps = [sample.step for sample in samples]

    def chart(label: str, *lines: Block, log: bool = False) -> Block:
        return blocks.lines(lines, x_label="step", y_label=label, log=log, marks=marks)

    zeros = blocks.series("zero", steps, [100 * sample.sparsity for sample in samples])
    ratios = [[each for each in sample.update_ratios.values() if 0 < each < math.inf] for sample in samples]
    ranks = {"highest": max, "median": statistics.median, "lowest": min}
    spread = [
        blocks.series(name, steps, [rank(each or [math.nan]) for each in ratios])  # type: ignore[operator]
        for name, rank in ranks.items()
    ]
    yield blocks.row(
        chart(norm.capitalize(), blocks.series(norm, steps, [sample.gradient_norm for sample in samples]), log=True),
        chart("Update-to-weight ratio of layers", *spread, log=True),
    )
    yield blocks.row(
        chart("Learning rate", *_rate_curves(samples)),
        chart("Zeros, in percent", zeros) if max(zeros["y"]) - min(zeros["y"]) >= 0.1 else None,
    )


def _thinned(samples: Sequence[Sample], kept: set[int]) -> list[Sample]:
    """Of each stretch, the sample with the largest gradient, so that no spike is hidden."""
    size = math.ceil(len(samples) / _POINTS)
    stretches = (samples[n : n + size] for n in range(0, len(samples), size))
    kept = kept | {max(stretch, key=lambda each: each.gradient_norm).step for stretch in stretches}
    return [sample for sample in samples if sample.step in kept]


def _rate_curves(samples: Sequence[Sample]) -> list[Block]:
    """Curves that coincide are drawn once. Of many, some from the lowest to the highest stand for all."""
    curves: dict[tuple[float | None, ...], str] = {}
    for name in dict.fromkeys(name for sample in samples for name in sample.rates):
        curves.setdefault(tuple(sample.rates.get(name) for sample in samples), name)
    ranked = sorted(curves, key=lambda rates: -max(rate or 0 for rate in rates))
    shown = dict.fromkeys(ranked[round(n * (len(ranked) - 1) / (_CURVES - 1))] for n in range(_CURVES) if ranked)
    steps = [sample.step for sample in samples]
    return [blocks.series(curves[rates], steps, [math.nan if r is None else r for r in rates]) for rates in shown]


def layer_warnings(layers: Mapping[str, LayerUpdate]) -> Iterator[Block]:
    """Each names the layer nearest to the output, where trouble with gradients starts."""
    for status in ("exploding", "stalled"):
        if paths := [path for path, each in layers.items() if each.status == status]:
            which = f"'{paths[-1] or 'the model'}'"
            which = f"{which} is {status}" if len(paths) == 1 else f"{len(paths):,} layers are {status}, up to {which}"
            yield blocks.text(f"{which}: {layers[paths[-1]].reason}.", "warning")


def layer_table(layers: Mapping[str, LayerUpdate], picked: Sequence[str], source: str) -> Block | None:
    """The picked layers. If there are too many to list, those with a status are kept."""
    paths = [
        path
        for path in layers
        if any(is_within(path, root) or root.rpartition(".")[0] == path for root in picked if path or not root)
    ]
    shown = set(sorted(paths, key=lambda path: bool(layers[path].status))[-MOST_ROWS:])
    rows = [
        [
            path or "the model",
            figure(each.gradient_norm),
            "" if math.isnan(each.update_ratio) else figure(each.update_ratio, 2),
            blocks.text(each.status, "warning") if each.status else "",
        ]
        for path, each in layers.items()
        if path in shown
    ]
    label = f"{f'{MOST_ROWS} of ' * (len(paths) > MOST_ROWS)}{counted(len(paths), 'layer')}, {source}"
    return blocks.table(["Layer", "Gradient norm", "Update / weight", ""], rows, label=label) if rows else None
