"""A merge's options: checked, and then worked out for each tensor."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from workbench.base import arguments
from workbench.base.errors import WorkbenchError, quoted
from workbench.model.running.context import ModelContext
from workbench.model.structure.tree import Tree
from workbench.surgery.merging.arithmetic import Mix
from workbench.surgery.rates.depths import find_depths

METHODS = ("linear", "slerp", "task_arithmetic", "ties", "dare", "dare_ties")
NEEDS_BASE = METHODS[2:]
DENSITIES = {"ties": 0.2, "dare": 0.5, "dare_ties": 0.5}  # the defaults

PerSource = Sequence[float | Sequence[float]]  # a sequence in the place of a number follows depth
Weights = PerSource | Mapping[Any, PerSource]  # by target
Density = float | PerSource | Mapping[Any, float | PerSource]


def checked(option: str, value: Any, count: int, context: ModelContext) -> Any:
    """`weights` or `density` as plain data, for `count` sources."""
    if not isinstance(value, Mapping):
        return _per_source(option, value, count)
    by_target: dict[str, Any] = {}
    for target, each in value.items():
        spec = context.spec(target)
        for name in [spec] if isinstance(spec, str) else context.select(target).roots:
            by_target.pop(name, None)  # the order counts
            by_target[name] = _per_source(option, each, count)
    return by_target


def _listed(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor | np.ndarray) else list(value) if type(value) is tuple else value


def _per_source(option: str, value: Any, count: int) -> Any:
    value = _listed(value)
    if option == "density" and not isinstance(value, list):
        return _number(option, value)
    if not isinstance(value, list) or len(value) != count:
        raise WorkbenchError(f"{option} must be a list of {count}, one for each source, but it is {value!r}.")
    return [
        [_number(option, anchor) for anchor in each] if isinstance(each, list) and each else _number(option, each)
        for each in map(_listed, value)
    ]


def _number(option: str, value: object) -> float:
    if option == "density":
        if not (share := arguments.share(option, value)):
            raise WorkbenchError("density is the share of each change that is kept, so it must be above 0.")
        return share
    try:
        return arguments.number(option, value, -math.inf)
    except WorkbenchError:
        raise WorkbenchError(f"Each weight must be a number, or a list of them, but one is {value!r}.") from None


def follows_depth(value: Any) -> bool:
    rows = value.values() if isinstance(value, Mapping) else [value]
    return any(isinstance(each, list) for row in map(_listed, rows) if type(row) is list for each in map(_listed, row))


class Schedule:
    """The mix of each tensor of a model. `weights` and `density` are as `checked` gives them, or None."""

    def __init__(
        self, context: ModelContext, method: str, count: int, weights: Any, density: Any, scale: float, seed: int
    ) -> None:
        tree = context.tree()
        self._method, self._count, self._scale, self._seed = method, count, scale, seed
        self._weights = _by_tensor(weights, context, tree)
        self._densities = _by_tensor(density, context, tree)
        self._depths = _depths(tree) if follows_depth(weights) or follows_depth(density) else {}

    def mix(self, name: str) -> Mix:
        method, weights = self._method, self._at(name, self._weights.get(name, 1.0))
        if method not in ("task_arithmetic", "dare") and abs(math.fsum(weights)) <= 1e-9 * max(map(abs, weights)):
            raise WorkbenchError(
                f"The weights of {name!r}, {weights}, sum to zero, and {method!r} divides by their sum. To subtract "
                "one change from another, use method='task_arithmetic'. To leave a layer alone, use target=."
            )
        if method.endswith("ties") and min(weights) < 0:
            raise WorkbenchError(
                f"The weights of {name!r} are {weights}, and {method!r} cannot elect a sign with a negative one. "
                f"Use {quoted(['task_arithmetic', 'dare'], last='or')}."
            )
        densities = self._at(name, self._densities.get(name, DENSITIES[method])) if method in DENSITIES else ()
        return Mix(method, weights, densities, self._scale, self._seed)

    def _at(self, name: str, row: Any) -> list[float]:
        return [
            float(np.interp(self._depths[name], np.linspace(0, 1, len(each)), each)) if isinstance(each, list) else each
            for each in (row if isinstance(row, list) else [row] * self._count)
        ]


def _by_tensor(value: Any, context: ModelContext, tree: Tree) -> dict[str, Any]:
    """The last target that has a tensor, under any of its names, decides."""
    if not isinstance(value, Mapping):
        return {} if value is None else dict.fromkeys(tree.tensors, value)
    return {name: row for target, row in value.items() for name in tensors_in(context, tree, target)}


def tensors_in(context: ModelContext, tree: Tree, target: Any) -> set[str]:
    """Parameters and buffers, with all the names of a tied one."""
    slots = context.resolver(tree).select(target)._slots()
    return {alias.name for slot in slots for alias in tree.aliases[id(slot.tensor)]}


def _depths(tree: Tree) -> dict[str, float]:
    """From 0 at the stem to 1 at the head. A buffer lies with the parameter before it."""
    found, depths, last = find_depths(tree), {}, 0.0
    for name, slot in tree.tensors.items():
        if (depth := found.get(tree.first_name(slot.tensor))) is not None:
            last = depth.depth / depth.top if depth.top else 0.0
        depths[name] = last
    return depths
