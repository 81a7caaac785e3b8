"""What a replacement does that its user may not expect."""

from collections.abc import Mapping

from torch import nn

from workbench.base.errors import quoted
from workbench.base.formatting import counted
from workbench.base.torch_private import registered
from workbench.model.running.trace import Trace
from workbench.model.state.parameter_constraints import parameter_constraints
from workbench.model.structure import kinds
from workbench.model.structure.tree import Tree, is_within


def side_effects(tree: Tree, made: Mapping[str, nn.Module]) -> list[str]:
    """Masks, ties and hooks that stay behind with the old layers. `tree` is from before the change."""
    kept = {id(module) for new in made.values() for module in new.modules()}
    gone = {each.path: each for path in made for each in tree.layers[path].walk() if id(each.module) not in kept}
    notes = []
    reused = {id(parameter) for new in made.values() for parameter in new.parameters()}
    slots = [slot for layer in gone.values() for slot in layer.tensors if id(slot.tensor) not in reused]
    for kind in parameter_constraints():
        if held := dict.fromkeys(slot.path for slot in slots if slot.key in kind.on(slot.module)):
            notes.append(f"The {kind.noun}s of {quoted(held)} left with the old weights.")
    if hooked := [path for path, each in gone.items() if each.module._forward_hooks or each.module._forward_pre_hooks]:
        notes.append(f"The hooks on {quoted(hooked)} are not on the new layers.")
    others = (other for slot in slots for other in tree.aliases[id(slot.tensor)] if other.path not in gone)
    if tied := [other.name for other in others if id(registered(other.module._parameters, other.key)) not in reused]:
        notes.append(f"No longer tied to the replaced layers: {quoted(dict.fromkeys(tied))}.")
    return notes


def unchecked_widths(tree: Tree, made: Mapping[str, nn.Module]) -> list[str]:
    """With no example inputs, a change of input width is the one misfit that can be seen."""
    notes = []
    for path, new in made.items():
        for size in ("in_features", "in_channels", "num_features"):
            before, after = getattr(tree.layers[path].module, size, None), getattr(new, size, None)
            if before and after and before != after:
                notes.append(
                    f"'{path}' now takes {after} inputs, not {before}. Give example inputs to have it checked."
                )
    return notes[:5]


def unreached_calls(tree: Tree, made: Mapping[str, nn.Module], trace: Trace) -> list[str]:
    """Where the model calls the function of a replaced layer directly, such as `F.relu` for `nn.ReLU`."""
    olds = [tree.layers[path].module for path in made]
    classes = {type(old) for old in olds if kinds.is_activation(old) or isinstance(old, nn.Dropout)}
    functions = {cls.__name__.lower().removesuffix("activation") for cls in classes}
    # Only where the user seems to mean all of a kind: under the parent that the replaced layers have in common.
    everywhere = all(path in made for path, layer in tree.layers.items() if type(layer.module) in classes)
    parents = {parent.path for path in made if (parent := tree.layers[path].parent)}
    missed: dict[str, dict[str, int]] = {}
    for (path, function), count in trace.calls.items():
        layer = tree.layers.get(path)
        if function.replace("_", "") not in functions or layer is None or type(layer.module) in classes:
            continue
        if (everywhere or path in parents) and not any(is_within(path, replaced) for replaced in made):
            missed.setdefault(function, {})[path or type(layer.module).__name__ + ".forward"] = count
    return [
        f"Could not reach {counted(sum(places.values()), 'call')} of F.{function}, made directly in {quoted(places)}."
        for function, places in missed.items()
    ]
