"""Changing an optimizer's groups under a running scheduler.

Schedulers keep a list with an item for each group. A new group would crash them, and they would revert an edited rate.
"""

import bisect
import gc
import math
from typing import Any

import torch

from workbench.training.optimizers import unwrapped

SCHEDULE_KEYS = ("initial_lr", "max_lr", "min_lr", "swa_lr")  # the rates that schedulers add to a group
_RATE_KEYS = ("lr", *SCHEDULE_KEYS)
_RATE_LISTS = ("base_lrs", "max_lrs", "_last_lr", "base_values", "restore_lr")  # the last two are timm's
_OTHER_LISTS = ("min_lrs", "lr_lambdas", "base_momentums", "max_momentums", "warmup_steps")


def schedulers_of(optimizer: torch.optim.Optimizer, attached: Any) -> list[Any]:
    """The attached scheduler and those inside it. If one is at work and was not attached, it is looked for."""
    if attached is not None:
        return [attached, *(each for scheduler in _inside(attached) for each in schedulers_of(optimizer, scheduler))]
    if not any("initial_lr" in group for group in optimizer.param_groups):
        return []  # ReduceLROnPlateau leaves no sign, and keeps nothing that a new rate would outdate
    candidates = (each for each in gc.get_objects() if _is_scheduler_class(type(each)))
    return [each for each in candidates if unwrapped(getattr(each, "optimizer", None)) is optimizer]


def _is_scheduler_class(cls: type) -> bool:
    if cls.__base__ is object:  # most of the process's objects, so it must be quick
        return cls.__name__ == "Scheduler"
    return any(base is torch.optim.lr_scheduler.LRScheduler or base.__name__ == "Scheduler" for base in cls.__mro__)


def base_rate(group: dict[str, Any]) -> float:
    """The rate that a schedule scales."""
    return float(group.get("max_lr", group.get("initial_lr", group["lr"])))


def append_group(optimizer: torch.optim.Optimizer, schedulers: list[Any], like: int) -> None:
    """Add an empty group with the settings of another, at the same point of the schedule."""
    count = len(optimizer.param_groups)
    group = {key: value for key, value in optimizer.param_groups[like].items() if key != "name"}
    optimizer.param_groups.append({**group, "params": []})
    for scheduler in schedulers:
        for name in (*_RATE_LISTS, *_OTHER_LISTS):
            items = getattr(scheduler, name, None)
            if isinstance(items, list) and len(items) == count:
                setattr(scheduler, name, [*items, items[like]])


def keep_groups(optimizer: torch.optim.Optimizer, schedulers: list[Any], count: int) -> None:
    """Drop the groups after the first `count`."""
    for scheduler in schedulers:
        for name in (*_RATE_LISTS, *_OTHER_LISTS):
            items = getattr(scheduler, name, None)
            if isinstance(items, list) and len(items) == len(optimizer.param_groups):
                setattr(scheduler, name, items[:count])
    del optimizer.param_groups[count:]


def set_base_rate(optimizer: torch.optim.Optimizer, schedulers: list[Any], index: int, old: float, new: float) -> None:
    """Move a group's base rate from `old` to `new`. It stays at its point of the schedule."""
    groups, source = optimizer.param_groups, index
    if not old:  # a rate of zero no longer shows where the schedule is, so take that from another group
        source = next((other for other, group in enumerate(groups) if base_rate(group)), index)
        old = base_rate(groups[source])

    def scaled(value: Any) -> Any:
        return value * 0 + new if not old or value == old else value * (new / old)

    def above(floor: float, value: Any) -> Any:
        """A floor is shared by all groups, so only the part above it scales."""
        return floor + (value - floor) * ((new - floor) / (old - floor)) if floor and old != floor else scaled(value)

    now, floor = groups[source]["lr"], _floor(_outermost(schedulers))
    groups[index].update({key: scaled(groups[source][key]) for key in _RATE_KEYS if key in groups[source]})
    groups[index]["lr"] = above(floor, now)
    for scheduler in schedulers:
        for name in _RATE_LISTS:
            items = getattr(scheduler, name, None)
            if isinstance(items, list) and len(items) == len(groups):
                setattr(scheduler, name, [*items[:index], scaled(items[source]), *items[index + 1 :]])
        if getattr(scheduler, "warmup_t", 0) and hasattr(scheduler, "warmup_steps"):  # timm's linear warm-up
            start, length, slope = scheduler.warmup_lr_init, scheduler.warmup_t, scheduler.warmup_steps[source]
            scheduler.warmup_steps[index] = (above(floor, start + slope * length) - start) / length
            done = float(now - start) / slope if slope else -1  # these schedulers do not keep the time
            if 0 <= round(done) < length and math.isclose(done, round(done), abs_tol=1e-9):
                groups[index]["lr"] = start + round(done) * scheduler.warmup_steps[index]


def _floor(scheduler: Any) -> float:
    """The rate that the schedule is now going towards, whatever a group's base rate is."""
    if milestones := getattr(scheduler, "_milestones", None):  # of SequentialLR
        return _floor(scheduler._schedulers[bisect.bisect(milestones, scheduler.last_epoch)])
    return min_rate(scheduler)


def min_rate(scheduler: Any) -> float:
    """The floor that all groups share, under PyTorch's name for it or timm's."""
    return float(getattr(scheduler, "eta_min", 0) or getattr(scheduler, "lr_min", 0))


def _outermost(schedulers: list[Any]) -> Any:
    inner = [each for scheduler in schedulers for each in _inside(scheduler)]
    return next((scheduler for scheduler in schedulers if scheduler not in inner), None)


def _inside(scheduler: Any) -> list[Any]:
    """The parts of PyTorch's SequentialLR and ChainedScheduler, and of timm's PlateauLRScheduler."""
    return [*getattr(scheduler, "_schedulers", ()), *filter(None, [getattr(scheduler, "lr_scheduler", None)])]
