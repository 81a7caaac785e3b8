"""`Checkpoint`, `Diff` and `Timeline`: plain readers of files, with the tables, plots and widgets that show them."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from workbench.base.files import PathLike
from workbench.checkpoints.compare import Comparison, compare
from workbench.checkpoints.convert import DType, convert
from workbench.checkpoints.reader import CheckpointReader, Source, read_checkpoint
from workbench.checkpoints.rules import Patterns, Rules
from workbench.training.timeline.history import RunHistory

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame


class Checkpoint(CheckpointReader):
    """A checkpoint's weights. Each lookup reads that tensor from the file, and keeps no copy.

    As the last line of a cell it shows an explorer. `key` says where in the file the weights were, `other_keys` where
    there are more, and `extras` holds everything else. A lookup gives a tensor as it is stored, without its scales or
    other companions; `dequantized`, statistics, `diff` and loading apply those.
    """

    def __init__(self, reader: CheckpointReader) -> None:
        vars(self).update(vars(reader))

    def table(self, *, values: bool = True) -> "DataFrame":
        """One row for each tensor, by name. Values are read a chunk at a time, or with `values=False` not at all."""
        from workbench.views.checkpoint_outline import tensor_table

        return tensor_table(self, values=values)

    def optimizer_table(self) -> "DataFrame":
        """One row for each parameter of the saved optimizers, with the root mean square of each array of its state.

        A row is called by its number, as "#3", unless the file proves its name. `named_by` gives the evidence.
        """
        from workbench.views.optimizer_outline import OptimizerOutline

        return OptimizerOutline(self).table()

    def plot_weights(self, target: Patterns | None = None, *, ax: "Axes | None" = None) -> "Figure":
        """A histogram of the weight matrices under a path, a glob or "re:…", or of its other tensors if it has none."""
        from workbench.views.checkpoint_plots import plot_weights

        return plot_weights(self, target, ax)

    def __repr__(self) -> str:
        from workbench.views.checkpoint_outline import CheckpointOutline

        return CheckpointOutline(self).listing().text()

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        from workbench.widgets.explorer import checkpoint_bundle

        return checkpoint_bundle(self)


class Diff(Comparison):
    """How `b` differs from `a`. As the last line of a cell it shows a tree colored by change.

    `added`, `removed`, `reshaped`, `changed` and `unchanged` are lists of names: those of `b`, except for removed
    tensors. `renamed` maps old names to new ones, and `rules` says the same in short. `unreadable` says why, for each
    tensor whose values could not be compared.
    """

    def __init__(self, comparison: Comparison) -> None:
        vars(self).update(vars(comparison))

    def table(self) -> "DataFrame":
        """One row for each tensor, by name and in order of depth. Measures are NaN where the shapes do not agree."""
        import pandas as pd

        table = pd.DataFrame([entry.record() for entry in self._entries]).set_index("name")
        return table.astype(dict.fromkeys(table.loc[:, "relative_change":], float))

    def plot(self, *, ax: "Axes | None" = None) -> "Figure":
        """Each layer's relative change, in order of depth. Running statistics are left out."""
        from workbench.views.checkpoint_plots import plot_diff

        return plot_diff(self, ax)

    def __repr__(self) -> str:
        from workbench.views.diff_outline import DiffOutline

        return DiffOutline(self).listing().text()

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        from workbench.widgets.diff_view import diff_bundle

        return diff_bundle(self)


class Timeline(RunHistory):
    """What each layer did over a run. As the last line of a cell it shows a heat map of layer against step.

    `paths` are the checkpoints, and `steps` their places along the `axis`: "step", "epoch" or "checkpoint". `layers`
    are in order of depth. `duplicates` maps each copy to its original, and `skipped` says why a file was left out.
    """

    def table(self, measure: str | None = None) -> "DataFrame":
        """A row for each layer of each checkpoint. With a `measure`, that column alone, as layer against step."""
        from workbench.views.timeline import layer_table

        return layer_table(self, measure)

    def metrics(self) -> "DataFrame":
        """What the checkpoints and the run's log record, by step. It may have steps at which nothing was saved."""
        from workbench.views.timeline import metric_table

        return metric_table(self)

    def plot(
        self,
        measure: str | None = None,
        target: Patterns | None = None,
        *,
        metric: str | None = None,
        ax: "Axes | None" = None,
    ) -> "Figure":
        """The heat map of "speed", "change", "norm", "growth" or "zeros", for the layers under a path or a glob."""
        from workbench.views.timeline_plot import plot_timeline

        return plot_timeline(self, measure, target, metric, ax)

    def diff(self, step: float, *, since: float | None = None) -> Diff:
        """How the checkpoint at `step` differs from the one before it, or from the one at `since`."""
        return Diff(self._compare(step, since))

    def __repr__(self) -> str:
        from workbench.views.timeline import listing

        return listing(self).text()

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        from workbench.widgets.timeline_view import timeline_bundle

        return timeline_bundle(self)


def open_checkpoint(
    source: Source,
    *,
    ema: bool = False,
    key: str | None = None,
    sha256: str | None = None,
    cache_dir: PathLike | None = None,
) -> Checkpoint:
    """Open a file, a folder, a URL or `hf://org/name[/file][@revision]`, reading no tensor data and running no code.

    A state dict or a model is accepted too. `ema=True` prefers the averaged weights, and `key="teacher"` names the
    entry that holds the weights when it is not a usual one. `sha256` is the file's hash, or the start of it.
    """
    reader = read_checkpoint(source, ema=ema, key=key, sha256=sha256, cache_dir=cache_dir)
    return reader if isinstance(reader, Checkpoint) else Checkpoint(reader)


def diff(a: Source, b: Source, *, ema: bool = False, rename: Rules | None = None) -> Diff:
    """Compare any two of file, state dict and model, a chunk at a time. `rename` gives rules for the names of `a`."""
    return Diff(compare(a, b, ema=ema, rename=rename))


def timeline(run: PathLike | Iterable[PathLike], *, ema: bool = False, key: str | None = None) -> Timeline:
    """Follow a run's folder, or a list of checkpoints in their order, comparing two at a time and running no code.

    It reads our folders, timm's, Lightning's and those of `Trainer`. `ema` and `key` are as for `open_checkpoint`.
    """
    return Timeline(run, ema=ema, key=key)


def convert_checkpoint(
    source: Source,
    destination: PathLike,
    *,
    rename: Rules | None = None,
    drop: Patterns | None = None,
    dtype: DType | Mapping[str, DType] | None = None,
    ema: bool = False,
    key: str | None = None,
    overwrite: bool = False,
) -> Checkpoint:
    """Write the weights of `source` to a safetensors file, atomically and a chunk at a time, and open that file.

    `dtype` casts the floating-point tensors; a dict of them by pattern, where the last match wins, can also cast whole
    numbers to other whole numbers. Patterns and rules see the names of `source`. Tied tensors are written once for each
    name, so that any loader finds them. A file that it did not write is replaced only with `overwrite`, and the source
    never is.
    """
    convert(source, destination, rename=rename, drop=drop, dtype=dtype, ema=ema, key=key, overwrite=overwrite)
    return open_checkpoint(destination)
