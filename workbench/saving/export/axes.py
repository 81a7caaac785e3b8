"""Dynamic axes: reading `dynamic=`, resizing the example, and finding by runs which axes must change together."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.base.errors import WorkbenchError, did_you_mean, quoted
from workbench.saving.export.signature import ExportCall

AxisNumbers = int | Sequence[int] | Mapping[int, str]
Dynamic = Mapping[str, AxisNumbers] | Mapping[int, AxisNumbers] | Sequence[int]
Sizes = Mapping["DynamicAxis", int]
Refusal = Callable[[Sizes], str | None]  # why the inputs cannot have those sizes, or None if they can
_MOST_GROUPINGS = 32  # each costs a few runs


class Member(NamedTuple):
    """One axis of one input, which grows by `rate` for each step of its group's first member."""

    position: int  # among the call's tensors
    dim: int
    input: str
    size: int
    rate: Fraction = Fraction(1)

    def __str__(self) -> str:
        return f"axis {self.dim} of '{self.input}'"


@dataclass(frozen=True)
class DynamicAxis:
    """Axes of the inputs that change together. Its size is that of the first."""

    members: tuple[Member, ...]
    name: str

    def __str__(self) -> str:
        return " and ".join(map(str, self.members))

    @property
    def size(self) -> int:
        return self.members[0].size

    def nearby_sizes(self) -> Iterator[int]:
        """Nearest first. A model's stride divides the example's size, or else is likely a power of two."""
        steps = {step for step in range(1, self.size + 1) if self.size % step == 0} | {2, 4, 8, 16, 32}
        for step in sorted(steps):
            yield from (size for size in (self.size + step, self.size + 2 * step, self.size - step) if size > 1)


def resized(call: ExportCall, sizes: Sizes, *, values: bool = True) -> ExportCall:
    """The example, cut or repeated along those axes. Without `values` its tensors are on the meta device."""
    tensors = call.tensors()
    shapes = [list(tensor.shape) for tensor in tensors]
    for axis, size in sizes.items():
        for member in axis.members:
            shapes[member.position][member.dim] = max(0, math.ceil(member.size + member.rate * (size - axis.size)))
    made = map(_repeated if values else lambda tensor, shape: tensor.new_empty(shape, device="meta"), tensors, shapes)
    return call.mapped(lambda _: next(made))


def _repeated(tensor: Tensor, shape: list[int]) -> Tensor:
    for dim, size in enumerate(shape):
        if size != tensor.shape[dim]:
            tensor = tensor.index_select(dim, torch.arange(size, device=tensor.device) % tensor.shape[dim])
    return tensor


def all_members(call: ExportCall, names: list[str]) -> list[Member]:
    return [
        Member(position, dim, names[position], size)
        for position, tensor in enumerate(call.tensors())
        for dim, size in enumerate(tensor.shape)
    ]


def requested(call: ExportCall, names: list[str], dynamic: Dynamic | None, batch: bool) -> list[DynamicAxis]:
    """Each axis that was asked for, alone."""
    members, asked = all_members(call, names), {}
    if batch:
        if not members:
            raise WorkbenchError("dynamic_batch=True needs an example input whose first axis is the batch.")
        asked[members[0]] = "batch"
    if not isinstance(dynamic, Mapping | list | tuple | None):
        raise WorkbenchError(
            f"dynamic must map inputs to axes, such as {{'input_ids': [0, 1]}}, but it is {dynamic!r}."
        )
    for key, dims in (dynamic if isinstance(dynamic, Mapping) else {0: dynamic} if dynamic else {}).items():
        if key not in names and not (type(key) is int and 0 <= key < len(names)):
            raise WorkbenchError(
                f"dynamic names {key!r}, but the example's tensors are {quoted(names, limit=12)}."
                f"{did_you_mean(str(key), names)}"
            )
        position = key if isinstance(key, int) else names.index(key)
        own = [member for member in members if member.position == position]
        for dim in dims if isinstance(dims, Mapping | list | tuple | range | set) else [dims]:
            if type(dim) is not int or not -len(own) <= dim < len(own):
                shape = tuple(member.size for member in own)
                raise WorkbenchError(f"dynamic names axis {dim!r} of '{names[position]}', whose shape is {shape}.")
            name = dims[dim] if isinstance(dims, Mapping) else f"{names[position]}_{own[dim].dim}"
            if not isinstance(name, str) or not name:
                raise WorkbenchError(f"The name of {own[dim]} must be text, but it is {name!r}.")
            asked[own[dim]] = name
    if empty := [member for member in asked if not member.size]:
        raise WorkbenchError(f"The example is empty along {empty[0]}, so it cannot be tried at other sizes.")
    return [DynamicAxis((member,), name) for member, name in asked.items()]


def grouped(asked: list[DynamicAxis], members: list[Member], model_refuses: Refusal) -> dict[DynamicAxis, list[int]]:
    """The asked axes, each with those that follow it, and up to two other sizes at which the model runs."""
    groups: dict[DynamicAxis, list[int]] = {}
    for axis in asked:
        taken = {member[:2] for group in groups for member in group.members}
        if axis.members[0][:2] in taken:
            continue
        free = [member for member in members if member[:2] not in taken and member != axis.members[0] and member.size]
        for group in itertools.islice(_groupings(axis, free), _MOST_GROUPINGS):
            working = (size for size in dict.fromkeys(group.nearby_sizes()) if not model_refuses({group: size}))
            # One size may run by chance, through broadcasting. Only an axis with a tight limit has no second.
            sizes = list(itertools.islice(working, 2))
            if len(sizes) == 2 or (sizes and (axis.size > 1 or len(group.members) == 1)):
                groups[group] = sizes
                break
        else:
            first = next(_groupings(axis, free))
            raise cannot_vary(
                axis, f"the model fails at every other size tried ({model_refuses({first: 2 * axis.size})})"
            )
    return groups


def _groupings(axis: DynamicAxis, free: list[Member]) -> Iterator[DynamicAxis]:
    """Likeliest first: the same axis of other inputs follows if it has the same size, as a mask follows the ids.

    A model may well run with that mask left behind, by broadcasting or padding it, so the fewest is not the likeliest.
    """
    [lead] = axis.members
    likely = [member for member in free if member.size == lead.size and member.dim == lead.dim]
    doubtful = [member for member in free if member.size == lead.size and member.dim != lead.dim]
    for member in free:  # a mask that also covers a cache, or an image beside its latents
        if member.size != lead.size and member.dim == lead.dim:
            doubtful += [member._replace(rate=Fraction(member.size, lead.size)), member]
    for count in range(len(likely) + len(doubtful) + 1):
        for changed in itertools.combinations([*likely, *doubtful], count):
            followers = [member for member in [*likely, *doubtful] if (member in likely) != (member in changed)]
            if len({member[:2] for member in followers}) == len(followers):
                yield replace(axis, members=(lead, *followers))


def separated(
    group: DynamicAxis, asked: list[DynamicAxis], sizes: set[int], works: Callable[[DynamicAxis, int], bool]
) -> list[DynamicAxis]:
    """A group's independent parts. An encoder's and a decoder's lengths may be equal in the example by chance."""
    names = {axis.members[0]: axis.name for axis in asked}

    def part(members: Sequence[Member]) -> DynamicAxis:
        given = [names[member] for member in members if member in names]
        return DynamicAxis(tuple(members), given[0] if given else f"{members[0].input}_{members[0].dim}")

    if any(member.size != group.size for member in group.members):
        return [group]
    lead, *others = group.members
    choices = (chosen for count in range(len(others)) for chosen in itertools.combinations(others, count))
    for chosen in itertools.islice(choices, _MOST_GROUPINGS):
        first, rest = part([lead, *chosen]), part([member for member in others if member not in chosen])
        if sizes and all(works(each, size) for each in (first, rest) for size in sizes):
            return [first, *separated(rest, asked, sizes, works)]
    return [group]


def cannot_vary(axis: DynamicAxis, cause: str) -> WorkbenchError:
    return WorkbenchError(
        f"Cannot make {axis.members[0]} dynamic: {cause}. Nothing was written. "
        f"Leave it out, and it keeps the example's size of {axis.size}."
    )
