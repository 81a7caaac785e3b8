"""The grammar of targets: from what a user types to a selection, and to plain data that a recipe can hold."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from workbench.base.errors import WorkbenchError, did_you_mean, quoted
from workbench.base.moved_classes import MOVED
from workbench.base.patterns import name_matcher
from workbench.model.structure import kinds
from workbench.model.structure.heads import find_heads
from workbench.model.structure.hidden_matrices import hidden_matrices
from workbench.model.structure.selection import Selection, Spec
from workbench.model.structure.tree import Layer, Tree, class_names, is_within, qualified_name, unwrap
from workbench.model.structure.weights import Weights

Target = str | type | nn.Module | Tensor | Selection | Iterable[Any]
MAX_NESTING = 30
HIDDEN_MATRIX = "kind:hidden_matrix"

_LAYER_KINDS: dict[str, Callable[[nn.Module], bool]] = {
    "activation": kinds.is_activation,
    "conv": kinds.is_conv,
    "embedding": kinds.is_embedding,
    "linear": kinds.is_linear,
    "norm": kinds.is_norm,
    "quantizable": kinds.is_quantizable,
    "quantized": kinds.is_quantized,
}
KINDS = tuple(sorted([*_LAYER_KINDS, "head", "hidden_matrix", "leaf", "prunable"]))


class Resolver:
    """Resolves targets on one tree. `run_order` gives paths in the order that they run, where that is known."""

    def __init__(
        self, tree: Tree, run_order: Callable[[], Sequence[str]] = tuple, weights: Weights | None = None
    ) -> None:
        self._tree = tree
        self._weights = weights or Weights(tree)
        self._run_order = run_order

    def select(self, *targets: Target | None, exclude: Target | None = None) -> Selection:
        """What all the targets have in common, less `exclude`. It is never empty."""
        specs = [self.spec(target) for target in targets] or [""]
        spec: Spec = specs[0] if len(specs) == 1 and exclude is None else {"select": specs}
        if exclude is not None:
            spec["exclude"] = self.spec(exclude)
        selection = Selection(self._tree, self._members(spec), spec, self._weights)
        if not selection.roots:
            if spec == []:
                raise WorkbenchError("The target is empty. Pick at least one layer.")
            raise WorkbenchError(f"Nothing is left of {spec!r}: its parts have nothing in common, or all is excluded.")
        return selection

    def lenient(self, names: Iterable[str]) -> Selection:
        """The named layers and tensors that still exist. It may be empty."""
        known = [name for name in names if name in self._tree.layers or name in self._tree.tensors]
        return Selection(self._tree, self._members(known), known, self._weights)

    def spec(self, target: object, depth: int = 0) -> Spec:
        """The target as plain data that means the same on this model, with or without example inputs."""
        if depth > MAX_NESTING:
            raise WorkbenchError(f"A target may be nested up to {MAX_NESTING} deep.")
        if target is None:
            return ""
        if isinstance(target, str):
            depends_on_run = target in ("kind:head", "kind:prunable", HIDDEN_MATRIX) or target.startswith("before:")
            return self._pinned(target, self._members(target)) if depends_on_run else target
        if isinstance(target, type):
            name = f"class:{qualified_name(target)}"
            layers = [layer for layer in self._tree.layers.values() if isinstance(layer.module, target)]
            return self._pinned(name, _contents(layers)) if layers else name
        if isinstance(target, Selection):
            if target._tree.root.module is not self._tree.root.module:
                return target._spec
            return self._pinned(target._spec, target._members, target.roots)
        if isinstance(target, nn.Module | Tensor):
            return self._names_of(target)
        if isinstance(target, re.Pattern):
            return f"re:{target.pattern}"
        if isinstance(target, Mapping):
            if not isinstance(target.get("select"), list) or not set(target) <= {"select", "exclude"}:
                raise WorkbenchError("A target given as a mapping needs a list under 'select', and may have 'exclude'.")
            return {key: self.spec(value, depth + 1) for key, value in target.items() if value is not None}
        if isinstance(target, Iterable) and not isinstance(target, bytes):
            parts = [self.spec(part, depth + 1) for part in target]
            return sorted(parts, key=repr) if isinstance(target, set | frozenset) else parts
        raise WorkbenchError(
            f"{target!r} is not a target. Use a path such as '0' or 'layer1.0', a glob, a class or a selection."
        )

    def _names_of(self, item: nn.Module | Tensor) -> Spec:
        if isinstance(item, nn.Module):
            names = self._tree.places.get(id(unwrap(item)), [])
        else:
            names = [slot.name for slot in self._tree.aliases.get(id(item), [])]
        if not names:
            raise WorkbenchError(f"This {type(item).__name__} is not part of the model. Was it replaced or copied?")
        return names[0] if len(names) == 1 else list(names)

    def _pinned(self, spec: Spec, members: frozenset[str], roots: list[str] | None = None) -> Spec:
        """`spec` if it gives these members with no further knowledge, or else their names."""
        try:
            if Resolver(self._tree)._members(spec) == members:
                return spec
        except WorkbenchError:
            pass  # it matches nothing now, or nothing without inputs
        return Selection(self._tree, members, spec).roots if roots is None else roots

    def _members(self, spec: Spec) -> frozenset[str]:
        if isinstance(spec, list):
            return frozenset().union(*map(self._members, spec))
        if isinstance(spec, dict):
            common = frozenset.intersection(*map(self._members, spec["select"] or [""]))
            return common - self._members(spec.get("exclude", []))
        if spec in self._tree.layers:
            return _contents([self._tree.layers[spec]])
        if spec in self._tree.tensors:
            return frozenset([spec])
        if members := self._matching(spec):
            return members
        raise WorkbenchError(self._no_match(spec))

    def _matching(self, text: str) -> frozenset[str]:
        prefix, _, rest = text.partition(":")
        layers = self._tree.layers.values()
        if text == "kind:prunable":
            return self._prunable()
        if text == HIDDEN_MATRIX:
            return frozenset(hidden_matrices(self._weights, self._run_order()))
        if prefix == "kind":
            return _contents(self._of_kind(rest))
        if prefix == "class":
            name = MOVED.get(rest, rest)
            return _contents(each for each in layers if name in class_names(type(each.module)))  # type: ignore[arg-type]
        if prefix == "before":
            return self._before(rest)
        matches = name_matcher(text)
        parameters = [name for name, slot in self._tree.tensors.items() if slot.is_parameter and matches(name)]
        return _contents(layer for layer in layers if layer.path and matches(layer.path)).union(parameters)

    def _of_kind(self, kind: str) -> list[Layer]:
        layers = self._tree.layers.values()
        if kind == "head":
            return find_heads(self._tree, self._run_order())
        if kind == "leaf":
            return [layer for layer in layers if kinds.is_leaf(layer)]
        if kind not in _LAYER_KINDS:
            raise WorkbenchError(f"There is no kind {kind!r}. The kinds are {quoted(KINDS, limit=20)}.")
        return [layer for layer in layers if _LAYER_KINDS[kind](layer.module)]

    def _prunable(self) -> frozenset[str]:
        """The layers that hold a prunable weight. Of one that holds a router as well, only that weight."""
        members: set[str] = set()
        for layer in self._tree.layers.values():
            if names := [slot.name for slot in layer.tensors if self._weights[slot].is_prunable]:
                routes = any(self._weights[slot].role == "router" for slot in layer.parameters())
                members.update(names if routes else _contents([layer]))
        return frozenset(members)

    def _before(self, name: str) -> frozenset[str]:
        """Everything that runs before a layer, or, where the order of running is unknown, is defined before it."""
        known = name in self._tree.layers or name in self._tree.tensors
        if not known and (endings := [f"before:{path}" for path in self._tree.layers if path.endswith("." + name)]):
            raise WorkbenchError(f"No layer is named {name!r}. Did you mean {quoted(endings, 3, 'or')}?")
        stop = self._tree.layer(self._tree.tensors[name].path if name in self._tree.tensors else name)
        first_call: dict[str, int] = {}
        for index, path in enumerate(self._run_order()):
            layer = self._tree.layers.get(path)
            while layer is not None and layer.path not in first_call:  # a ModuleList starts with its first member
                first_call[layer.path] = index
                layer = layer.parent
        members: set[str] = set()
        while stop.parent is not None:
            siblings = stop.parent.children
            for index, sibling in enumerate(siblings):
                timed = sibling.path in first_call and stop.path in first_call
                if first_call[sibling.path] < first_call[stop.path] if timed else index < siblings.index(stop):
                    members |= _contents([sibling])
            members.update(slot.name for slot in stop.parent.tensors)
            stop = stop.parent
        return frozenset(members)

    def _no_match(self, text: str) -> str:
        prefix, _, rest = text.partition(":")
        if text == "kind:head":
            return "No layer matches 'kind:head': the model does not end in a linear layer or a 1×1 convolution."
        if text == HIDDEN_MATRIX:
            return (
                f"No layer matches {text!r}: this {type(self._tree.root.module).__name__} has no 2-D weight between "
                "its stem and its head. Convolution kernels do not count, since torch.optim.Muon refuses them."
            )
        if prefix == "class":
            present = {type(layer.module).__name__ for layer in self._tree.layers.values()}
            wanted = rest.rpartition(".")[2]
            return f"No layer matches the class {wanted}.{did_you_mean(wanted, sorted(present))}"
        if prefix == "before":
            return f"No layer matches {text!r}: nothing comes before it."
        if prefix == "kind":
            return f"No layer matches {text!r} in this {type(self._tree.root.module).__name__}."
        names = [path for path in self._tree.layers if path]
        if text.endswith(("weight", "bias")) or len(self._tree.tensors) < 5000:
            names += list(self._tree.tensors)
        if endings := [name for name in names if name.endswith("." + text)]:
            return f"No layer matches {text!r}. Did you mean {quoted(endings, 3, 'or')}? Use '*.{text}' for all."
        nearest = did_you_mean(rest if prefix == "re" else text, names)
        top = [layer.path for layer in self._tree.root.children]
        return f"No layer matches {text!r}.{nearest or f' The model holds {quoted(top, 8)}.' * bool(top)}"


def _contents(layers: Iterable[Layer]) -> frozenset[str]:
    """The layers, with every layer and tensor under them."""
    members: set[str] = set()
    for top in layers:
        if top.path not in members:
            for layer in top.walk():
                members.add(layer.path)
                members.update(slot.name for slot in layer.tensors)
    return frozenset(members)


def literal_names(spec: Spec) -> list[str]:
    """The strings that a target is built from, apart from what it excludes."""
    if isinstance(spec, str):
        return [spec]
    return [name for part in (spec["select"] if isinstance(spec, dict) else spec) for name in literal_names(part)]


def renamed(name: str, moves: Mapping[str, str | None]) -> str | None:
    """Where a name is after layers have moved, or None if it has gone."""
    for old, new in moves.items():
        if is_within(name, old):
            return None if new is None else new + name[len(old) :]
    return name
