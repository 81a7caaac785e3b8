"""Factorizing a linear or conv layer into two thin ones, by SVD."""

import dataclasses
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from workbench.base import arguments
from workbench.base.errors import WorkbenchError, quoted
from workbench.base.formatting import counted, percent, short_number
from workbench.model.journal import Journal
from workbench.model.running.calls import always_called
from workbench.model.running.context import ModelContext
from workbench.model.structure import kinds
from workbench.model.structure.heads import find_heads
from workbench.model.structure.selection import Selection
from workbench.model.structure.sparing import named_outright, spared_notes
from workbench.model.structure.targets import Target
from workbench.model.structure.tree import Layer, Tree
from workbench.model.structure.weights import WeightInfo
from workbench.surgery import parts
from workbench.surgery.edit import Callables, Data, Edit, perform_once
from workbench.surgery.new_layers.placement import put_in_place
from workbench.surgery.replacing import notes
from workbench.surgery.report import Report
from workbench.tensors.casting import widened
from workbench.tensors.chunks import require_values

_STACKS = "fused experts are one parameter, which the model's own code multiplies by, so two layers cannot replace it"


class Factorized(nn.Sequential):
    """The two factors, for a model whose code reads the layer's `weight`. Pickled models name this class."""

    transposed = False

    @property
    def weight(self) -> Tensor:
        first, second = (cast(Tensor, layer.weight) for layer in self)  # which LoRA may have lent
        groups = getattr(self[0], "groups", 1)
        product = second.reshape(groups, len(second) // groups, -1) @ first.reshape(groups, len(first) // groups, -1)
        whole = product.view(len(second), *first.shape[1:])
        return whole.T if self.transposed else whole

    @property
    def bias(self) -> Tensor | None:
        return self[1]._parameters["bias"]


def matrix_shape(layer: Layer) -> tuple[int, int, int]:
    """The weight's groups, and the outputs and inputs of each."""
    weight, groups = layer.module.get_parameter("weight"), getattr(layer.module, "groups", 1)
    outputs = weight.shape[1 - kinds.input_axis(layer.module)]
    return groups, outputs // groups, weight.numel() // outputs


def matrices(layer: Layer) -> Tensor:
    """The weight as (groups, outputs, inputs), in float32 or better."""
    weight = layer.module.get_parameter("weight").detach()
    weight = weight.T if kinds.is_transposed_linear(layer.module) else weight
    return widened(weight.reshape(matrix_shape(layer)))


def singular_values(layer: Layer) -> Tensor:
    """Largest first. For a grouped conv, each stands for those of that place in all the groups."""
    _require_finite(layer)
    return torch.linalg.vector_norm(torch.linalg.svdvals(matrices(layer)).cpu().double(), dim=0)  # type: ignore[no-any-return]


def kept_energy(values: Tensor) -> Tensor:
    """For each rank from 1 up, the share of the weight's squared norm that it keeps."""
    summed = values.square().cumsum(0)
    return summed / summed[-1] if summed[-1] else torch.ones_like(summed)


def break_even(layer: Layer) -> int:
    """The highest rank at which the two factors are smaller than the weight."""
    _, outputs, inputs = matrix_shape(layer)
    return (outputs * inputs - 1) // (outputs + inputs)


def factorizable(selection: Selection) -> list[Layer]:
    """Routers, constants and adapters have to be named."""
    named, infos = named_outright(selection), _weights_of(selection)
    for info in infos.values():
        if info.packed:
            raise WorkbenchError(f"'{info.slot.name}' {info.obstacle}. Factorize before quantizing.")
    found = parts.each_once(layer for layer, info in infos.items() if not info.spared or info.slot.name in named)
    if not found and (stacks := _stacks(selection)):
        raise WorkbenchError(f"Cannot factorize {quoted(stacks)}: {_STACKS}.")
    plain = [each for each in found if parts.computes_plainly(each.module) and not each.children]
    if not (plain := [each for each in plain if not getattr(each.module, "transposed", False) and each.parent]):
        why = f": {quoted(each.path for each in found)} is transposed, adapted or computed in another way" * bool(found)
        raise WorkbenchError(f"There is no plain linear or conv layer within {quoted(selection.roots)}{why}.")
    return plain


def _weights_of(selection: Selection) -> dict[Layer, WeightInfo]:
    layers = (selection._tree.layers[path] for path in selection.modules)
    infos = {layer: selection._weights.of_layer(layer) for layer in layers if kinds.is_quantizable(layer.module)}
    return {layer: info for layer, info in infos.items() if info is not None}


def _stacks(selection: Selection) -> list[str]:
    return [name for name in selection.parameters if selection._weights[name].role == "experts"]


def _require_finite(layer: Layer) -> None:
    require_values(f"{layer.path}.weight", weight := layer.module.get_parameter("weight"))
    if not weight.isfinite().all():
        raise WorkbenchError(f"'{layer.path}' has NaN or infinity among its weights, so it has no SVD.")


@dataclasses.dataclass(frozen=True, eq=False)
class Factorize(Edit):
    kind = "factorize"
    is_lossy = True
    changes_structure = True
    target: Target
    rank: int | None = None
    energy: float | None = None

    def resolve(self, context: ModelContext) -> Self:
        if (self.rank is None) == (self.energy is None):
            raise WorkbenchError(
                "Give either rank, or the share of energy to keep. wb.plot_spectrum() helps to choose."
            )
        rank = None if self.rank is None else arguments.whole_number("rank", self.rank, low=1)
        energy = None if self.energy is None else arguments.share("energy", self.energy)
        return dataclasses.replace(self, target=context.spec(self.target), rank=rank, energy=energy)

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        selection = context.select(self.target)
        tree, trace, layers = selection._tree, context.trace_if_it_runs(selection._tree), factorizable(selection)
        is_named = [layer.path for layer in layers] == selection.roots[:1] == selection.roots
        ranks, errors, factors, too_large, tied = {}, {}, {}, [], []
        for layer in layers:
            if not is_named and len(tree.aliases[id(layer.module.weight)]) > len(tree.places[id(layer.module)]):
                tied.append(layer.path)
                continue
            _require_finite(layer)
            left, values, right = torch.linalg.svd(matrices(layer), full_matrices=False)
            kept = kept_energy(torch.linalg.vector_norm(values.cpu().double(), dim=0))
            rank = self.rank or min(int((kept < (self.energy or 0)).sum()) + 1, len(kept))
            if is_named and rank > len(kept):
                raise WorkbenchError(f"rank is {rank}, but the weight of '{layer.path}' has rank {len(kept)} at most.")
            if not is_named and rank > break_even(layer):
                too_large.append(layer.path)
                continue
            root = values[:, :rank].sqrt()  # half to each factor, so that both train at a like pace
            factors[layer.path] = (root[:, :, None] * right[:, :rank], left[:, :, :rank] * root[:, None])
            ranks[layer.path], errors[layer.path] = rank, float((1 - kept[rank - 1]).clamp(min=0).sqrt())
        left_out = [f"Left out {quoted(too_large)}: the factors would be no smaller."] * bool(too_large)
        left_out += [f"Left out {quoted(tied)}: the weight is tied. Name such a layer alone."] * bool(tied)
        left_out += spared_notes(info for layer, info in _weights_of(selection).items() if layer not in layers)
        left_out += [f"Left out {quoted(_stacks(selection))}: {_STACKS}."] * bool(_stacks(selection))
        if not ranks:
            return Report("Nothing changed: no layer would get smaller.", notes=left_out, result={"ranks": {}})

        called = always_called(context, tree)
        never_called = [path for path in ranks if _is_only_read(tree.layers[path], called)]
        with journal.trial():
            _install(ranks, never_called, factors, tree, journal)
            with_weight = list(ranks) if trace and context.trace_if_it_runs(context.tree()) is None else never_called
        made = _install(ranks, with_weight, factors, tree, journal)
        sizes = [
            sum(p.numel() for each in side for p in each.parameters())
            for side in ([tree.layers[path].module for path in made], made.values())
        ]
        span = f"{min(ranks.values())}" + f" to {max(ranks.values())}" * (len(set(ranks.values())) > 1)
        summary = (
            f"Factorized {counted(len(made), 'layer')} at rank {span}: {short_number(sizes[0])} → "
            f"{short_number(sizes[1])} parameters. The weights change by up to {percent(max(errors.values()), 1)}."
        )
        result = {"ranks": ranks, "with_weight": with_weight, "errors": {p: round(e, 6) for p, e in errors.items()}}
        report = Report(summary, list(made), left_out + notes.side_effects(tree, made), result)
        if sizes[1] >= sizes[0]:
            report.notes.append(f"It has not got smaller. That takes a rank of {break_even(layers[0])} or less.")
        if never_called:
            report.notes.append(f"The model reads the weight of {quoted(never_called)} whole, so it gets no faster.")
        if heads := [head.path for head in find_heads(tree) if head.path in made and not is_named]:
            report.notes.append(f"The head, {quoted(heads)}, is among them.")
        return report

    @classmethod
    def relied_on_inputs(cls, result: Data) -> bool:
        return bool(result.get("with_weight"))

    @classmethod
    def replay(cls, request: Data, result: Data, context: ModelContext, journal: Journal, callables: Callables) -> None:
        tree = context.tree()
        for path, rank in result["ranks"].items():
            if factorizable(context.select(path)) and not 0 < rank <= min(matrix_shape(tree.layer(path))[1:]):
                raise WorkbenchError(f"The rank {rank!r} does not fit '{path}'.")
        _install(result["ranks"], result.get("with_weight", ()), {}, tree, journal)


def _is_only_read(layer: Layer, run_order: list[str] | None) -> bool:
    if run_order is not None:
        return layer.path not in run_order and layer.parent is not None and layer.parent.path in run_order
    return layer.parent is not None and isinstance(layer.parent.module, nn.MultiheadAttention)


def _install(ranks: Data, with_weight: Any, factors: Data, tree: Tree, journal: Journal) -> dict[str, nn.Module]:
    made: dict[str, nn.Module] = {}
    for path, rank in ranks.items():
        old: Any = tree.layer(path).module
        pair = _empty_factors(old, rank)
        for layer, values in zip(pair, factors.get(path, (None, None)), strict=True):
            shape = layer.get_parameter("weight").shape
            weight = old.weight.new_zeros(shape) if values is None else values.reshape(shape).contiguous()
            layer.weight = nn.Parameter(weight.to(old.weight.dtype), old.weight.requires_grad)
        pair[1].bias = old.bias  # the same parameter, so that its optimizer state stays
        made[path] = Factorized(*pair) if path in with_weight else nn.Sequential(*pair)
        if path in with_weight:
            vars(made[path])["transposed"] = kinds.is_transposed_linear(old)
        for place in tree.places[id(old)]:
            put_in_place(tree.layers[place], made[path], tree, journal)
    return made


def _empty_factors(old: Any, rank: int) -> tuple[nn.Module, nn.Module]:
    if kinds.is_linear(old):
        inputs, outputs = old.weight.shape[kinds.input_axis(old)], old.weight.shape[1 - kinds.input_axis(old)]
        return nn.Linear(inputs, rank, False, "meta"), nn.Linear(rank, outputs, False, "meta")
    conv, middle = getattr(nn, f"Conv{len(old.kernel_size)}d"), rank * old.groups
    geometry = {name: getattr(old, name) for name in ("kernel_size", "stride", "padding", "dilation", "padding_mode")}
    common = {"groups": old.groups, "bias": False, "device": "meta"}
    return conv(old.in_channels, middle, **geometry, **common), conv(middle, old.out_channels, 1, **common)


def factorize(
    model: nn.Module,
    target: Target,
    *,
    rank: int | None = None,
    energy: float | None = None,
    inputs: Any = None,
    dry_run: bool = False,
) -> Report:
    """Replace linear and conv layers by two thin ones each. See `Workbench.factorize`."""
    return perform_once(Factorize(target, rank, energy), model, inputs, dry_run=dry_run)
