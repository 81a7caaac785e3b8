"""Integer attributes, such as `num_heads`, to update after a cut: which they could be, and their new values."""

import copy
import itertools
import re
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import FrozenInstanceError, dataclass, field
from typing import Any, TypeGuard

import numpy as np
from torch import Tensor, nn

from workbench.model.structure.layer_sizes import ShapeOf, has_stock_forward
from workbench.model.structure.reading_code import names_in_code

Sizes = dict[str, Any]  # "num_heads" on the module itself, or "config.num_heads" on an object that it holds
_COUNTS_HEADS = re.compile(r"^(?!.*(dim|size|chan|chs|feat|width)).*head", re.I)
_HEADS_PER_GROUP = re.compile(r"(key_value|kv)_groups|n_rep|per_kv", re.I)
_IS_WIDTH = re.compile(r"dim|size|feat|chan|chs?$|plane|width|shape|split|hidden|embe?d|inner|d_model|^n[fx]$", re.I)
_IS_SOMETHING_ELSE = re.compile(
    r"kernel|window|patch|im(a?ge?)_|grid|chunk|max|block|seq|len|stride|pad|vocab|pool|ratio|id?x|batch|cache|"
    r"(?<!all_)head_?([qkv]+_)?(dim|size)|dim_head|per_|group|^_",
    re.I,
)
_LARGEST_AXIS_NUMBER = 4  # `self.dim = 2` is more likely an axis than a width
_MOST_ATTEMPTS = 48


@dataclass
class SizeChanges:
    """The sizes that a module's own code handles."""

    changed: dict[int, list[int]] = field(default_factory=dict)  # what each size becomes
    of_heads: dict[int, int] = field(default_factory=dict)
    unchanged: set[int] = field(default_factory=set)
    loses_key_values: bool = False

    def add(self, old: int, new: int, *, heads: bool = False) -> None:
        if old == new:
            self.unchanged.add(old)
        elif new not in self.changed.setdefault(old, []):
            self.changed[old].append(new)
        if heads and old != new:
            self.of_heads[old] = new

    def certain(self, size: int) -> int | None:
        """What a size becomes, if every size of that value becomes the same."""
        becomes = self.changed.get(size, [])
        return becomes[0] if len(becomes) == 1 and size not in self.unchanged else None

    def possible(self, size: int) -> list[int]:
        """What a size could become: the fate of an equal size, or else of one that it is a part or a multiple of."""
        scaled = [
            size * new // old
            for old, news in self.changed.items()
            for new in news
            if size > 1 and (old % size == 0 or size % old == 0) and size * new % old == 0
        ]
        return list(dict.fromkeys(self.changed.get(size, []) + scaled))


def is_size(value: object) -> bool:
    if type(value) is int:
        return True
    return _is_short_sequence(value) and all(type(item) is int for item in value)


def _is_short_sequence(value: object) -> TypeGuard[list[Any] | tuple[Any, ...]]:
    """No named tuple, which cannot be built from a list."""
    return isinstance(value, list | tuple) and 0 < len(value) <= 256 and not hasattr(value, "_fields")


def without_numpy(value: Any) -> Any:
    """An attribute with Python's integers for NumPy's, which is what a width from `np.prod` is."""
    if _is_short_sequence(value) and any(isinstance(item, np.integer) for item in value):
        return type(value)(map(without_numpy, value))
    return int(value) if isinstance(value, np.integer) else value


def looks_like_width(name: str) -> bool:
    return bool(_IS_WIDTH.search(name)) and not _IS_SOMETHING_ELSE.search(name)


def counts_heads(name: str) -> bool:
    return bool(_COUNTS_HEADS.search(name))


def own_sizes(module: nn.Module) -> Sizes:
    return {name: size for name, value in vars(module).items() if is_size(size := without_numpy(value))}


def certain_updates(module: nn.Module, changes: SizeChanges) -> Sizes:
    """The attributes whose name and value leave no doubt. They are updated even if `forward` never reads them."""
    found: Sizes = {}
    for name, value in own_sizes(module).items():
        # Where one key/value head serves all the others, the size of its group is the number of heads.
        per_group = not changes.loses_key_values and _HEADS_PER_GROUP.search(name)
        if (counts_heads(name) or per_group) and isinstance(value, int) and value in changes.of_heads:
            found[name] = changes.of_heads[value]
        elif looks_like_width(name):
            items = [value] if isinstance(value, int) else value
            new = [changes.certain(item) if item > _LARGEST_AXIS_NUMBER else None for item in items]
            if all(new):
                found[name] = new[0] if isinstance(value, int) else type(value)(new)
    return found


def matching_axes(modules: Iterable[nn.Module], shape_of: ShapeOf) -> dict[nn.Module, Sizes]:
    """Attributes that equal the same axis of the same tensor in every instance of a class follow that axis."""
    by_class: dict[type, list[nn.Module]] = defaultdict(list)
    for module in modules:
        if not has_stock_forward(module) and (module._parameters or module._buffers):
            by_class[type(module)].append(module)
    found: dict[nn.Module, Sizes] = defaultdict(dict)
    for instances in by_class.values():
        axes = [_own_axes(module, shape_of) for module in instances]
        for name in filter(looks_like_width, own_sizes(instances[0])):
            values = [vars(module).get(name) for module in instances]
            olds = [value[0] if isinstance(value, tuple | list) and len(value) == 1 else value for value in values]
            keys = [
                key for key in axes[0] if all(own.get(key, [0])[0] == old for own, old in zip(axes, olds, strict=True))
            ]
            for module, own, value, old in zip(instances, axes, values, olds, strict=True):
                if len(news := {own[key][1] for key in keys}) == 1 and (new := news.pop()) != old:
                    found[module][name] = type(value)([new]) if isinstance(value, tuple | list) else new
    return found


def _own_axes(module: nn.Module, shape_of: ShapeOf) -> dict[tuple[str, int], tuple[int, int]]:
    tensors = {**module._parameters, **module._buffers}
    return {
        (key, dim): sizes
        for key, tensor in tensors.items()
        if tensor is not None
        for dim, sizes in enumerate(zip(tensor.shape, shape_of(tensor), strict=True))
    }


def is_settings(value: object) -> bool:
    """Whether an attribute is a plain object that could hold sizes, such as a config."""
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, Tensor | types.ModuleType)


def candidates(module: nn.Module, changes: SizeChanges) -> dict[str, list[Any]]:
    """For each size that the module's code may read: its present value, then what it could become."""
    read = names_in_code(module)
    # One that the code does not mention may be read from elsewhere. It counts if it equals a size that changes.
    values = {
        name: value
        for name, value in own_sizes(module).items()
        if name in read or "group" in name or (isinstance(value, int) and value in changes.changed)
    }
    for holder, settings in vars(module).items():
        if holder in read and is_settings(settings):
            for name in sorted(read.intersection({*vars(settings), *getattr(settings, "attribute_map", ())})):
                if is_size(value := without_numpy(getattr(settings, name, None))):
                    values[f"{holder}.{name}"] = value
    found = {}
    for name, value in values.items():
        if name.startswith("_") or name.endswith(("idx", "index")):
            continue
        if isinstance(value, int):
            others: list[Any] = changes.possible(value)
        else:
            outcomes = {item: [*changes.changed.get(item, []), item] for item in value}
            picks = (dict(zip(outcomes, pick, strict=True)) for pick in itertools.product(*outcomes.values()))
            others = [type(value)([pick[item] for item in value]) for pick in itertools.islice(picks, 8)]
        if others := [other for other in others if other != value]:
            found[name] = [value, *others[:8]]
    # Try first those that match a size outright, and of those the ones named like a size.
    return dict(
        sorted(
            found.items(), key=lambda item: (_is_unread(item[0], read), _implausibility(item[0], item[1][0], changes))
        )
    )


def _is_unread(name: str, read: frozenset[str]) -> bool:
    return name.rpartition(".")[2] not in read and "group" not in name


def _implausibility(name: str, value: Any, changes: SizeChanges) -> tuple[bool, bool]:
    named = counts_heads(name) or looks_like_width(name.rpartition(".")[2]) or "groups" in name
    return isinstance(value, int) and value not in changes.changed, not named


def attempts(start: Sizes, choices: Mapping[str, list[Any]]) -> Iterator[Sizes]:
    """Settings to try: those that differ from `start` in one attribute, then in two, and so on."""

    def all_of_them() -> Iterator[Sizes]:
        for count in range(1, len(choices) + 1):
            for names in itertools.combinations(choices, count):
                others = [[v for v in choices[name] if v != start.get(name, choices[name][0])] for name in names]
                for values in itertools.product(*others):
                    attempt = start | dict(zip(names, values, strict=True))
                    yield {name: v for name, v in attempt.items() if name not in choices or v != choices[name][0]}

    return itertools.islice(all_of_them(), _MOST_ATTEMPTS)


def as_attributes(module: nn.Module, sizes: Sizes) -> dict[str, Any]:
    """What to set on the module. A config may be shared, so to change one it gets a copy of its own."""
    attributes: dict[str, Any] = {}
    for name, value in sizes.items():
        holder, _, inner = name.partition(".")
        if not inner:
            attributes[name] = value
            continue
        if holder not in attributes:
            attributes[holder] = copy.copy(getattr(module, holder))
        try:
            setattr(attributes[holder], inner, value)
        except FrozenInstanceError:
            vars(attributes[holder])[inner] = value
    return attributes
