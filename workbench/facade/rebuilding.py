"""`Workbench` methods that rebuild a model from its parts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from torch import nn

from workbench.analysis.measure.activations import measure_activations
from workbench.base.errors import WorkbenchError, quoted
from workbench.editing.assembled import AssembledEditor
from workbench.facade.base import Facade
from workbench.model.running.renumbering import last_trim
from workbench.model.structure.targets import Target
from workbench.surgery.assembling.edit import Assemble
from workbench.surgery.assembling.features import FeatureModel, build_features
from workbench.surgery.checkpointing import CheckpointActivations, KeepActivations
from workbench.surgery.depth.duplicating import Duplicate
from workbench.surgery.embeddings import ResizeEmbedding
from workbench.surgery.folding import FoldNorms
from workbench.surgery.freezing_rows import FreezeRows, RowIndices, UnfreezeRows
from workbench.surgery.inserting import Insert
from workbench.surgery.lineage import lineage_of
from workbench.surgery.lora import AddLora, MergeLora, new_heads
from workbench.surgery.low_rank import Factorize, factorizable
from workbench.surgery.parts import outermost_layers
from workbench.surgery.report import Report
from workbench.surgery.vocabulary.edit import TrimReport, TrimVocabulary

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame


class RebuildingMethods(Facade):
    def assemble(
        self,
        parts: Sequence[str | nn.Module] | Mapping[str, Any],
        *,
        adapters: Mapping[str, Any] | None = None,
        frozen: Target | None = None,
        share: bool = False,
        inputs: Any = None,
        seed: int | None = None,
    ) -> Self:
        """A new workbench, on an `nn.Sequential` of copies of these parts. They keep their nested names.

        A part is a path, a module, or "+name" for a registered adapter or one of `adapters`, where each is a module or
        `{"key": name, "kwargs": {...}}`. `parts` may also be a torchdistill model config. `frozen` is a target in the
        new model. With `share=True` the tensors are the original's own, frozen flags included. The parts are checked
        on `inputs`, which by default are what the first of them gets on the example inputs.
        """
        parent = self._editor
        with parent.lock:
            edit = Assemble(parts, adapters, frozen, share, seed).resolve(parent.context)
            assembly = edit.build(parent.context, inputs)
            new = type(self)(assembly.model)  # type: ignore[call-arg]
            context, example = new._editor.context, parent.context.example
            if assembly.result["parts"] or inputs is not None:
                context.set_example(assembly.inputs, None)
            else:  # a config with no `sequential` gives the whole model
                context.example = example
            new._editor = AssembledEditor(context, parent, edit, assembly)
            if share:
                parent.announce()
            return new

    def features(
        self, target: Target | int | Mapping[str, Any] | None = None, *, as_dict: bool = False, share: bool = False
    ) -> FeatureModel:
        """A copy of the model that returns these layers' outputs, and stops after the last. It has their `channels`
        and `strides`.

        `target` gives layers or stage indices, in the order wanted; by default it is every stage. The result is a
        list, a dict by path with `as_dict=True`, or a dict with the keys of a `target` that is one. With `share=True`
        the tensors are the original's own.
        """
        with self._editor.lock:
            return build_features(self._editor.context, target, as_dict=as_dict, share=share)

    def insert(
        self,
        layer: nn.Module | str | Callable[..., nn.Module],
        *,
        before: Target | None = None,
        after: Target | None = None,
        name: str | None = None,
        seed: int | None = None,
        dry_run: bool = False,
        **options: Any,
    ) -> Report:
        """Put a new layer before or after each outermost layer of a target, with its dtype, device and mode.

        `layer` is a module (copied for each further place), a class, an adapter's name, or a factory `fn(neighbor)`.
        `options` go to the class, the adapter or the factory.
        """
        return self._editor.apply(Insert(layer, before, after, name, options, seed), dry_run=dry_run)

    def duplicate(self, target: Target, *, times: int = 1, share: bool = False, dry_run: bool = False) -> Report:
        """Put copies of a block after it. Later blocks are renumbered, and layer indices and the config follow.

        With `share=True` the copies use the block's own parameters.
        """
        return self._editor.apply(Duplicate(target, times, share), dry_run=dry_run)

    def factorize(
        self, target: Target, *, rank: int | None = None, energy: float | None = None, dry_run: bool = False
    ) -> Report:
        """Replace each linear or conv layer of the target by two low-rank factors, from a truncated SVD.

        Give the `rank`, or the share of each weight's squared norm to keep as `energy`. Of several layers, those that
        would get no smaller are left.
        """
        return self._editor.apply(Factorize(target, rank, energy), dry_run=dry_run)

    def add_lora(
        self,
        target: Target | None = None,
        *,
        rank: int = 8,
        alpha: float | None = None,
        dropout: float = 0.0,
        also_train: Target | None = None,
        freeze: bool = True,
        seed: int | None = None,
        dry_run: bool = False,
    ) -> Report:
        """Give the target's weights a trainable update `alpha / rank * B @ A`, and with `freeze` freeze all else.

        By default the target is every linear layer but the head, `alpha` is the rank, and `also_train` is a head
        that `replace_head` has made, or that `from_pretrained` drew at random.
        """
        if also_train is None and self._editor.in_transaction:  # whose steps the edit cannot see yet
            steps = [*lineage_of(self._editor.context.model).steps, *self._editor.recipe()]
            also_train = new_heads(steps, self._editor.context, target)
        return self._editor.apply(AddLora(target, rank, alpha, dropout, also_train, freeze, seed), dry_run=dry_run)

    def merge_lora(self, target: Target | None = None, *, dry_run: bool = False) -> Report:
        """Merge the LoRA adapters into the weights, and remove them. The model has its original keys again."""
        return self._editor.apply(MergeLora(target), dry_run=dry_run)

    def fold_norms(self, target: Target | None = None, *, dry_run: bool = False) -> Report:
        """Fold each BatchNorm, at its running statistics, into the conv or linear layer whose output only it reads."""
        return self._editor.apply(FoldNorms(target), dry_run=dry_run)

    def resize_embedding(
        self,
        num_tokens: int,
        *,
        target: Target | None = None,
        train_new: bool = False,
        seed: int | None = None,
        dry_run: bool = False,
    ) -> Report:
        """Give the token embedding, or the `target`, `num_tokens` rows. Its head, tied or not, and `vocab_size` follow.

        New rows start near the mean of the old. With `train_new=True` they train even if the old rows are frozen.
        """
        return self._editor.apply(ResizeEmbedding(num_tokens, target, train_new, seed), dry_run=dry_run)

    def trim_vocabulary(
        self,
        tokenizer: Any = None,
        texts: Iterable[str] | Iterable[int] | None = None,
        *,
        ids: Iterable[int] | None = None,
        target: Target | None = None,
        exact: bool = False,
        dry_run: bool = False,
    ) -> TrimReport:
        """Drop the tokens that neither the texts nor the `ids` need, from every embedding and head that ids index.

        `report.tokenizer` is the new tokenizer that matches. It splits the texts as before, and can still encode any
        text. Special tokens stay, as do those in the example inputs and the calibration data, and their ids follow
        there and in the configs. With `exact=True` it is an error if more than the `ids` would have to stay.
        """
        report = self._editor.apply(TrimVocabulary(tokenizer, texts, ids, target, exact), dry_run=dry_run)
        assert isinstance(report, TrimReport)
        return report

    @property
    def trimmed_tokenizer(self) -> Any:
        """The tokenizer from the last `trim_vocabulary` that is in force, or None. It follows undo and redo."""
        return last_trim(self._editor.context.model).tokenizer

    def freeze_rows(self, target: Target, rows: RowIndices, *, dry_run: bool = False) -> Report:
        """Hold these rows of a parameter, or of a layer's weight and bias, against any optimizer and weight decay.

        `rows` is an index, a list of them, a range, a slice or a boolean mask.
        """
        return self._editor.apply(FreezeRows(target, rows), dry_run=dry_run)

    def unfreeze_rows(self, target: Target, rows: RowIndices, *, dry_run: bool = False) -> Report:
        """Let these rows train. In a frozen tensor, they alone then do."""
        return self._editor.apply(UnfreezeRows(target, rows), dry_run=dry_run)

    def checkpoint_activations(
        self,
        target: Target | None = None,
        *,
        every: int | None = None,
        flatten: bool = False,
        skip_last: bool = False,
        dry_run: bool = False,
    ) -> Report:
        """Recompute the target's blocks in the backward pass, to save memory. Gradients and keys stay the same.

        With `every`, the target is an `nn.Sequential`, and each run of so many layers is one checkpoint; `flatten`
        opens nested ones. `skip_last` leaves out the last block or layer, whose activations are needed at once.
        """
        return self._editor.apply(CheckpointActivations(target, every, flatten, skip_last), dry_run=dry_run)

    def keep_activations(self, target: Target | None = None, *, dry_run: bool = False) -> Report:
        """Turn off the checkpointing that `checkpoint_activations` turned on."""
        return self._editor.apply(KeepActivations(target), dry_run=dry_run)

    def activations(self, target: Target | None = None) -> "DataFrame":
        """One row for each layer of the target, on its output for the example inputs: zeros, dead channels and more."""
        from workbench.views.rebuilding import activation_table

        context = self._editor.context
        return activation_table(measure_activations(context, list(context.select(target).modules)))

    def plot_activations(self, target: Target, *, ax: "Axes | None" = None) -> "Figure":
        """A histogram of one layer's output on the example inputs, with its share of zeros and its dead channels."""
        from workbench.views.rebuilding import plot_activations

        context = self._editor.context
        path = _one([layer.path for layer in outermost_layers(context.select(target), "plot_activations")])
        return plot_activations(path, measure_activations(context, [path])[path], ax)

    def plot_spectrum(self, target: Target, *, ax: "Axes | None" = None) -> "Figure":
        """The singular values of one layer's weight, and the energy that each rank keeps, to choose for `factorize`."""
        from workbench.views.rebuilding import plot_spectrum

        layers = {layer.path: layer for layer in factorizable(self._editor.context.select(target))}
        return plot_spectrum(layers[_one(list(layers))], ax)


def _one(paths: list[str]) -> str:
    if len(paths) > 1:
        raise WorkbenchError(f"This plot is of one layer, but the target has {quoted(paths)}. Name one.")
    return paths[0]
