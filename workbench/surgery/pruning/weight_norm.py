"""Pruning under weight norm, where the layer's weight is `g * v / |v|` and the mask is on `v`."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from workbench.analysis.channels.computed_weights import lengths_of, normed_weight
from workbench.base.errors import WorkbenchError
from workbench.model.journal import Journal
from workbench.model.structure.selection import Selection
from workbench.model.structure.tree import Slot
from workbench.model.structure.weights import Weights, computing_steps
from workbench.surgery.pruning.methods import Weight
from workbench.tensors.bitmask import BitMask


def gains_of(selection: Selection, slots: Sequence[Slot]) -> dict[str, Slot]:
    """The `g` of each slot that is a `v`."""
    return {slot.name: gain for slot in slots if (gain := selection._weights.gain_of(slot)) is not None}


def as_computed(weight: Weight, gains: Mapping[str, Slot]) -> Weight:
    """With the values that the layer multiplies by. The length of `v` says nothing of them."""
    if weight.name not in gains:
        return weight
    return weight._replace(values=normed_weight(weight.values, gains[weight.name].tensor.detach()))


def stored_as(slot: Slot, values: Tensor, gains: Mapping[str, Slot]) -> list[tuple[Tensor, Tensor]]:
    """Tensors with new values, from which the layer computes this weight."""
    if slot.name not in gains:
        return [(slot.tensor, values)]
    gain = gains[slot.name].tensor
    lengths = lengths_of(values, gain)
    return [(slot.tensor, values.where(lengths > 0, slot.tensor.detach())), (gain, lengths.to(gain.dtype))]


@contextmanager
def as_plain_layers(weights: Weights, gains: Mapping[str, Slot], journal: Journal) -> Iterator[None]:
    """Inside, each `v` holds its layer's weight and is used as it is, so a solver can refit it. Then `g` follows."""
    bypasses, tensors = Journal(journal.model), weights.tree.tensors
    directions = {name: tensors[name].tensor.detach().clone() for name in gains}
    with bypasses.trial():
        for name, gain in gains.items():
            journal.write(tensors[name].tensor, normed_weight(tensors[name].tensor.detach(), gain.tensor.detach()))
            layer, key = weights.owner(tensors[name])
            if isinstance(step := computing_steps(layer.module, key)[0], nn.Module):
                bypasses.set_attribute(step, "forward", lambda gain, direction: direction)
            else:
                hooks = layer.module._forward_pre_hooks
                handle = next(handle for handle, hook in hooks.items() if hook is step)
                bypasses.set_item(hooks, handle, functools.partial(_use_direction, key))
        yield
    for name, gain in gains.items():
        weight = tensors[name].tensor.detach()
        lengths = lengths_of(weight, gain.tensor)
        journal.write(gain.tensor, lengths)
        if not lengths.all():  # a channel of zeros is a `g` of zero, since `v` is divided by its length
            journal.write(tensors[name].tensor, weight.where(lengths > 0, directions[name]))


def _use_direction(key: str, layer: nn.Module, args: object) -> None:
    vars(layer)[key] = getattr(layer, f"{key}_v")


def gains_among(weights: Weights, tensors: Iterable[Tensor]) -> dict[str, Slot]:
    """The `g` of each of these tensors that is a `v` of the model."""
    slots = (weights.tree.aliases[id(each)][0] for each in tensors if id(each) in weights.tree.aliases)
    return {slot.name: gain for slot in slots if (gain := weights.gain_of(slot)) is not None}


def gains_after(slots: Sequence[Slot], masks: Sequence[BitMask], gains: Mapping[str, Slot]) -> dict[str, Tensor]:
    """New values for each `g` that must change, so that the weights that stay keep their values."""
    rescaled = {}
    for slot, mask in zip(slots, masks, strict=True):
        if slot.name in gains:
            gain, whole = gains[slot.name].tensor.detach(), slot.tensor.detach()
            before, after = lengths_of(whole, gain), lengths_of(whole.masked_fill(mask.dense(whole.device), 0), gain)
            if not after.all():
                raise WorkbenchError(
                    f"This would zero a whole channel of '{slot.name}', and weight norm would then divide by zero. "
                    "Prune less, or remove the weight norm first."
                )
            if not torch.equal(before, after):
                rescaled[gains[slot.name].name] = gain * after / before
    return rescaled
