"""Capturing a model with dynamic axes, finding their limits, and choosing the sizes at which to check the file."""

import inspect
import itertools
import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import torch
from torch import nn
from torch.export import ExportedProgram

from workbench.base.errors import describe_error
from workbench.base.torch_private import pytree, rolled_recurrence, sizes_of_one_allowed
from workbench.saving.export.axes import (
    DynamicAxis,
    Refusal,
    Sizes,
    all_members,
    cannot_vary,
    grouped,
    resized,
    separated,
)
from workbench.saving.export.limits import AxisLimits, Lookups, guarded, table_limits
from workbench.saving.export.signature import ExportCall

_LONGEST_RUN = 1024  # an upper limit beyond this is reported, but costs too much to check
_MOST_GROWTH, _FEW_VALUES = 8, 4096  # so does one at which an input is that much larger, unless it is still small
_MOST_SHORTER = 3


@dataclass
class Captured:
    """`checks` are the sizes to run, the example's first.

    The model also runs at sizes that the program's guards refuse, and may take another path there: at the `holes`
    within the limits, at `corners` where several axes are near an end at once, at the few `shorter` sizes below the
    limits, and at any number of others if the axis is `fenced`.
    """

    program: ExportedProgram
    traced: dict[DynamicAxis, int] = field(default_factory=dict)
    limits: dict[DynamicAxis, AxisLimits] = field(default_factory=dict)
    holes: dict[DynamicAxis, list[int]] = field(default_factory=dict)
    corners: list[Sizes] = field(default_factory=list)
    shorter: dict[DynamicAxis, list[int]] = field(default_factory=dict)
    fenced: set[DynamicAxis] = field(default_factory=set)
    checks: list[Sizes] = field(default_factory=lambda: [{}])

    def without_guards(self) -> list["Captured"]:
        """For a format that has none. Its file is checked at the holes and corners. Either it is right at the
        shorter sizes too, as it mostly is, or it must refuse them."""

        def checked_at(odd: dict[DynamicAxis, list[int]]) -> list[Sizes]:
            return [{**self.traced, axis: size} for axis, sizes in odd.items() for size in sizes]

        checks = self.checks + [sizes for sizes in checked_at(self.holes) + self.corners if sizes not in self.checks]
        narrow = replace(self, holes={}, corners=[], fenced=self.fenced | set(self.shorter), checks=checks)
        if not self.shorter:
            return [narrow]
        limits = self.limits | {axis: self.limits[axis]._replace(low=min(each)) for axis, each in self.shorter.items()}
        return [replace(narrow, fenced=self.fenced, limits=limits, checks=checks + checked_at(self.shorter)), narrow]


class _Trials:
    """Runs of the model at other sizes, each made once."""

    def __init__(self, module: nn.Module, call: ExportCall) -> None:
        self.module, self._call = module, call
        self._outcomes: dict[tuple[torch.Size, ...], tuple[str | None, Lookups]] = {}

    def refusal(self, sizes: Sizes) -> str | None:
        return self._outcome(sizes)[0]

    def is_affordable(self, sizes: Sizes) -> bool:
        before, after = (
            max(map(torch.numel, resized(self._call, each, values=False).tensors())) for each in ({}, sizes)
        )
        is_short = all(size <= max(_LONGEST_RUN, 2 * axis.size) for axis, size in sizes.items())
        return is_short and after <= max(_MOST_GROWTH * before, _FEW_VALUES)

    def lookups(self, sizes: Sizes) -> list[tuple[int, int]]:
        return self._outcome(sizes)[1].seen

    def _outcome(self, sizes: Sizes) -> tuple[str | None, Lookups]:
        call = resized(self._call, sizes)
        if (key := tuple(tensor.shape for tensor in call.tensors())) not in self._outcomes:
            self._outcomes[key] = None, (lookups := Lookups())
            try:
                with lookups:
                    call.run(self.module)
            except Exception as error:
                self._outcomes[key] = describe_error(error), lookups
        return self._outcomes[key]


def capture(
    module: nn.Module,
    call: ExportCall,
    names: list[str],
    asked: list[DynamicAxis],
    trace: Callable[[ExportCall, torch.export.ShapesCollection | None], ExportedProgram],
) -> Captured:
    """`trace` calls torch.export on the module."""
    if not asked:
        return Captured(trace(call.copy(), None))
    trials = _Trials(module, call)
    groups = grouped(asked, all_members(call, names), trials.refusal)
    program, traced, guards_refuse = _trace_general(call, groups, trials, trace)
    program_trials = _Trials(program.module(), call)

    def refused(sizes: Sizes) -> bool:
        return bool(guards_refuse(sizes) or trials.refusal(sizes))

    def works_apart(part: DynamicAxis, size: int) -> bool:
        """The program is run too. The model may ignore an input, such as a mask of ones, that the program reads."""
        return not (refused(sizes := {**traced, part: size}) or program_trials.refusal(sizes))

    captured = Captured(program)
    for group, others in groups.items():
        sizes = {group.size, *others, traced[group] - 1} - {traced[group], 0, 1}
        sizes = {size for size in sizes if not refused({**traced, group: size})}
        parts = separated(group, asked, sizes, works_apart)
        captured.traced |= dict.fromkeys(parts, traced[group])
    for axis in captured.traced:
        _find_limits(captured, axis, trials, guards_refuse)
    captured.checks = _checks(captured, refused, trials.is_affordable)
    captured.corners = [sizes for sizes in _corners(captured) if guards_refuse(sizes) and not trials.refusal(sizes)]
    return captured


def _trace_general(
    call: ExportCall,
    groups: dict[DynamicAxis, list[int]],
    trials: _Trials,
    trace: Callable[[ExportCall, torch.export.ShapesCollection], ExportedProgram],
) -> tuple[ExportedProgram, dict[DynamicAxis, int], Refusal]:
    """The example's own sizes may be special: one, square, or just those for which nothing needs padding."""
    own = {axis: axis.size if axis.size > 1 else others[0] for axis, others in groups.items()}
    distinct: dict[DynamicAxis, int] = {}
    for axis, others in groups.items():
        distinct[axis] = next((size for size in others if size not in distinct.values()), others[0])
    attempts = []
    ways = [(own, False)] + [(distinct, False)] * (distinct != own and not trials.refusal(distinct))
    for traced, rolled in ways + [(own, True)] * any(isinstance(each, nn.RNNBase) for each in trials.module.modules()):
        sample, shapes = resized(call, traced).copy(), torch.export.ShapesCollection()
        members = [member for axis in groups for member in axis.members]
        for position, tensor in enumerate(sample.tensors()):
            shapes[tensor] = {each.dim: torch.export.Dim.AUTO for each in members if each.position == position}
        with sizes_of_one_allowed(), rolled_recurrence() if rolled else nullcontext():
            program = trace(sample, shapes)
        _mend_guards(program, trials.module)
        refuses = _guards(program, call)
        causes = {
            axis: [refuses({**traced, axis: size}) for size in sorted({axis.size, *others} - {traced[axis]})]
            for axis, others in groups.items()
        }
        stuck = {axis: found[0] for axis, found in causes.items() if all(found)}
        refused = sum(cause is not None for found in causes.values() for cause in found)
        attempts.append((stuck, refused, program, traced, refuses))
        if not refused:
            break
    stuck, _, program, traced, refuses = min(attempts, key=lambda attempt: (len(attempt[0]), attempt[1]))
    for axis, cause in stuck.items():
        raise cannot_vary(axis, f"the model's code makes a constant of it ({cause})")
    return program, traced, refuses


def _mend_guards(program: ExportedProgram, module: nn.Module) -> None:
    """PyTorch's guards look for keyword inputs inside `**kwargs`, which the program lacks, so each call would fail.

    Some refuse an input's size of one only because tracing takes no size for one. The file is checked at that size.
    """
    program._guards_code[:] = [each for each in program._guards_code if not re.fullmatch(r"L\[\S+\] != 1", each)]
    for each in inspect.signature(module.forward).parameters.values():
        if each.kind is each.VAR_KEYWORD:
            program._guards_code[:] = [guard.replace(f"L['{each.name}']", "L") for guard in program._guards_code]


def _guards(program: ExportedProgram, call: ExportCall) -> Refusal:
    """The conditions on shapes under which the program holds. They need no values, so any size is cheap to try."""
    check = program.module()._guards_fn

    def refusal(sizes: Sizes) -> str | None:
        try:
            check(*pytree.tree_leaves(tuple(resized(call, sizes, values=False))))  # type: ignore[operator]
        except (AssertionError, ArithmeticError) as error:
            return str(error)[:300]
        return None

    return refusal


def _find_limits(captured: Captured, axis: DynamicAxis, trials: _Trials, guards: Refusal) -> None:
    base, traced = captured.traced, captured.traced[axis]

    def runs(size: int) -> bool:
        return size > 0 and not trials.refusal({**base, axis: size})

    limits, holes = guarded(lambda size: not guards({**base, axis: size}), traced)
    low, high, step = limits
    captured.holes[axis] = list(filter(runs, holes))
    outside = [traced + 1, traced + step // 2] * (step > 1) + ([high + step] if high else [])
    shorter = list(itertools.islice(itertools.takewhile(runs, range(low - step, 0, -step)), _MOST_SHORTER + 1))
    if len(shorter) > _MOST_SHORTER or any(
        not trials.is_affordable({**base, axis: size}) or runs(size) for size in outside
    ):
        captured.fenced.add(axis)
    if 0 < len(shorter) <= _MOST_SHORTER:
        captured.shorter[axis] = shorter

    if not runs(traced + step):
        high = traced
    else:  # past the example's size, indices that are values of the input only repeat
        lookups = {size: trials.lookups({**base, axis: size}) for size in (traced, traced + step)}
        forecasts = (limits.at_most(size) for size in table_limits(lookups))
        high = next((size for size in forecasts if size > 8 * _LONGEST_RUN or not runs(size + step)), high)
    captured.limits[axis] = AxisLimits(next(filter(runs, range(low, traced, step)), traced), high, step)


def _checks(captured: Captured, refused: Callable[[Sizes], bool], affordable: Callable[[Sizes], bool]) -> list[Sizes]:
    """The example, all axes at their lowest, all at once at sizes that differ, and each alone at its ends."""
    base, limits = captured.traced, captured.limits
    lowest = {axis: each.low for axis, each in limits.items()}
    larger = {
        axis: each.at_most(base[axis] * 3 // 2 + rank * each.step)
        for rank, (axis, each) in enumerate(limits.items(), 1)
    }
    wanted = [base, lowest, larger]
    for axis, each in limits.items():
        wanted += [{**base, axis: size} for size in (each.low, each.at_most(base[axis] + each.step))]
        ends = filter(affordable, ({**others, axis: each.high} for others in (lowest, base) if each.high))
        wanted += itertools.islice(itertools.filterfalse(refused, ends), 1)
    checks = [{axis: axis.size for axis in base}, *itertools.filterfalse(refused, wanted)]
    return list({tuple(sizes.values()): sizes for sizes in checks}.values())


def _corners(captured: Captured) -> list[Sizes]:
    """Each limit was found with the other axes at rest, but a guard may join axes, as one on an image's area does."""
    ends = (
        {each.low, each.at_most(max(captured.traced[axis], _LONGEST_RUN) if each.high else 2 * captured.traced[axis])}
        for axis, each in captured.limits.items()
    )
    return [dict(zip(captured.limits, sizes, strict=True)) for sizes in itertools.product(*ends)]
