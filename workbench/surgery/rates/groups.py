"""Parameter groups, from a plan and the live model."""

import dataclasses
import fnmatch
from typing import Any

from torch import Tensor

from workbench.base.errors import WorkbenchError
from workbench.model.structure import kinds
from workbench.model.structure.rate_plan import PickedGroup, RatePlan
from workbench.model.structure.targets import Resolver
from workbench.model.structure.tree import Slot, Tree, join
from workbench.surgery.rates.depths import Depth, find_depths
from workbench.tensors.chunks import shape_of


@dataclasses.dataclass
class ParamGroup:
    name: str
    lr: float
    weight_decay: float
    tower: str
    depth: int | None
    by_hand: bool
    below_top: int = 0  # how many depths lie above it
    parameters: dict[str, Tensor] = dataclasses.field(default_factory=dict)

    def for_optimizer(self) -> dict[str, Any]:
        # No "lr_scale": timm's schedulers would apply the decay a second time.
        return {
            "params": [*self.parameters.values()],
            "name": self.name,
            "lr": self.lr,
            "weight_decay": self.weight_decay,
        }


def build_groups(tree: Tree, plan: RatePlan) -> list[ParamGroup]:
    """Each trainable parameter in exactly one group. Depths ignore what is frozen, so names and rates are stable."""
    depths = find_depths(tree, plan.matcher) if plan.layer_decay != 1 else {}
    picked: dict[int, PickedGroup] = {}
    for each in plan.picked:  # a later pick wins
        picked.update(dict.fromkeys(map(id, Resolver(tree).lenient(each.names).parameters.values()), each))
    listed = _listed_as_exempt(tree)
    exempt = {name: _is_exempt(tree.tensors[name], plan, listed) for name in tree.parameters}
    has_decay = {picked[id(p)].name for name, p in tree.parameters.items() if id(p) in picked and not exempt[name]}

    groups: dict[str, ParamGroup] = {}
    for name, parameter in tree.parameters.items():
        if parameter.requires_grad:
            if pick := picked.get(id(parameter)):
                group = _by_hand(pick, plan, exempt[name], split=pick.name in has_decay)
            else:
                group = _by_depth(depths.get(name), plan, exempt[name])
            groups.setdefault(group.name, group).parameters[name] = parameter
    for override in plan.overrides:
        if (found := groups.get(override.name)) is not None:
            found.by_hand = True
            found.lr = found.lr if override.lr is None else override.lr
            found.weight_decay = found.weight_decay if override.weight_decay is None else override.weight_decay
    towers = list(dict.fromkeys(depth.tower for depth in depths.values() if depth.tower != "head"))
    sections = [*(towers or [""]), "head", *(each.name + " (picked)" for each in plan.picked)]

    def order(group: ParamGroup) -> tuple[int, int, bool]:
        pick = picked.get(id(next(iter(group.parameters.values()))))
        section = sections.index(pick.name + " (picked)" if pick else group.tower)
        return section, group.depth or 0, group.name.endswith("no_decay")

    return sorted(groups.values(), key=order)


def optimizer_groups(tree: Tree, plan: RatePlan) -> list[dict[str, Any]]:
    if not (groups := build_groups(tree, plan)):
        raise WorkbenchError("Nothing in the model is trainable, so there are no groups. Unfreeze something first.")
    return [group.for_optimizer() for group in groups]


def _by_depth(depth: Depth | None, plan: RatePlan, exempt: bool) -> ParamGroup:
    suffix, weight_decay = ("no_decay", 0.0) if exempt else ("decay", plan.weight_decay)
    if depth is None:
        return ParamGroup(suffix, plan.lr, weight_decay, "", None, False)
    name, below_top = join(depth.tower, f"layer_{depth.depth}_{suffix}"), depth.top - depth.depth
    lr = depth_rate(plan, plan.layer_decay, below_top)
    return ParamGroup(name, lr, weight_decay, depth.tower, depth.depth, False, below_top)


def depth_rate(plan: RatePlan, layer_decay: float, below_top: int) -> float:
    return plan.lr * max(plan.min_scale, layer_decay**below_top)


def _by_hand(pick: PickedGroup, plan: RatePlan, exempt: bool, *, split: bool) -> ParamGroup:
    lr = plan.lr if pick.lr is None else pick.lr
    if pick.weight_decay is not None:
        return ParamGroup(pick.name, lr, pick.weight_decay, "", None, True)
    if exempt and plan.weight_decay:
        return ParamGroup(f"{pick.name}_no_decay" if split else pick.name, lr, 0.0, "", None, True)
    return ParamGroup(pick.name, lr, plan.weight_decay, "", None, True)


def _listed_as_exempt(tree: Tree) -> list[str]:
    """Patterns from `no_weight_decay()` of the model, and of any backbone inside it."""
    patterns = []
    for path, layer in tree.layers.items():
        if hasattr(type(layer.module), "no_weight_decay") or "no_weight_decay" in vars(layer.module):
            patterns += [join(path, str(name)) for name in layer.module.no_weight_decay()]  # type: ignore[operator]
    return patterns


def _is_exempt(slot: Slot, plan: RatePlan, listed: list[str]) -> bool:
    if not plan.decay_listed and any(fnmatch.fnmatchcase(slot.name, pattern) for pattern in listed):
        return True
    if kinds.is_norm(slot.module):
        return not plan.decay_norms
    is_vector = len(shape_of(slot.tensor) or (0, 0)) <= 1  # layer scales and the like count as biases
    return (is_vector or slot.key == "bias") and not plan.decay_biases
