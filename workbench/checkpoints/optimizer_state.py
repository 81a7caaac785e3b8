"""An optimizer's saved state, by parameter. PyTorch saves it by number, so the names have to be worked out."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from workbench.checkpoints import limits
from workbench.checkpoints.datafile import reading
from workbench.checkpoints.formats.paths import read_path, usual_choice
from workbench.checkpoints.limits import OverLimit
from workbench.checkpoints.ordering import keeps_order
from workbench.checkpoints.placeholder import label
from workbench.checkpoints.reader import CheckpointReader
from workbench.checkpoints.stored import Shape
from workbench.checkpoints.walking import as_stored
from workbench.model.structure.wrappers import without_wrappers

# "order" is no proof: an optimizer can be given its parameters in any order.
Evidence = Literal["recorded", "shape", "order", "none"]
_DEEPEST = 3
_STATISTICS = ("running_mean", "running_var")


class ParameterState(NamedTuple):
    optimizer: str  # where it is in the file
    group: int
    number: str
    name: str | None
    evidence: Evidence
    settings: Mapping[str, Any]  # of its group
    state: Mapping[str, Any]


def parameter_states(checkpoint: CheckpointReader) -> list[ParameterState]:
    """Empty if there is no optimizer in the file, or beside it."""
    root, found = _beside(checkpoint) or checkpoint._contents.root, list[ParameterState]()
    ours = root.get("workbench") if isinstance(root, Mapping) else None
    with reading(checkpoint.name):
        optimizers = dict(_optimizers("", root, 0, set()))
        _require_within_limit(len(saved["param_groups"]) for saved in optimizers.values())
        groups = [(key, *each) for key, saved in optimizers.items() for each in enumerate(saved["param_groups"])]
        _require_within_limit(len(group["params"]) for *_, group in groups)
        recorded = ours.get("optimizer_names") if isinstance(ours, Mapping) else None
        own = [(key, index) for key, index, _ in groups if key.partition(".")[0] == "optimizer"]
        listed = (
            dict(zip(own, recorded, strict=True)) if isinstance(recorded, list) and len(recorded) == len(own) else {}
        )
        shapes = _parameter_shapes(checkpoint) if optimizers and "" not in optimizers else {}
        for key, index, group in groups:
            numbers = [number for number in group["params"] if isinstance(number, int | str)]
            states = [optimizers[key]["state"].get(number) for number in numbers]
            states = [each if isinstance(each, Mapping) else {} for each in states]
            names = _recorded(group.get("param_names") or listed.get((key, index)) or numbers, len(numbers))
            named = names or _inferred(list(map(_shape_of, states)), shapes, keeps_order(checkpoint))
            settings = {label(name): value for name, value in group.items() if name not in ("params", "param_names")}
            for number, (name, evidence), state in zip(numbers, named, states, strict=True):
                found.append(ParameterState(key, index, label(number), name, evidence, settings, state))
    return found


def _beside(checkpoint: CheckpointReader) -> dict[str, Any]:
    """Trainer and accelerate keep the optimizer in a file of its own."""
    if not checkpoint.files or usual_choice([checkpoint.files[0].name]) is None:
        return {}
    paths = (checkpoint.files[0].with_name(name) for name in ("optimizer.pt", "optimizer.bin"))
    return {path.name: read_path(path).root for path in paths if path.is_file()}


def _require_within_limit(counts: Iterator[int]) -> None:
    """A pickle can hold one long list many times."""
    if sum(counts) > limits.ENTRIES:
        raise OverLimit("its optimizer's number of parameters", limits.ENTRIES, "entries")


def _optimizers(path: str, value: Any, depth: int, seen: set[int]) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    entries = dict(enumerate(value[:16])) if isinstance(value, list | tuple) else value
    if not isinstance(entries, Mapping) or id(value) in seen:
        return
    seen.add(id(value))
    groups = entries.get("param_groups")
    if isinstance(entries.get("state"), Mapping) and isinstance(groups, list | tuple):
        if all(isinstance(group, Mapping) and isinstance(group.get("params"), list | tuple) for group in groups):
            yield path, entries
    elif depth < _DEEPEST and len(entries) <= 100:  # a larger one is a state dict
        for key, item in entries.items():
            yield from _optimizers(f"{path}.{label(key)}".lstrip("."), item, depth + 1, seen)


def _recorded(names: Any, count: int) -> list[tuple[str | None, Evidence]]:
    if not isinstance(names, list | tuple) or len(names) != count or not all(isinstance(n, str | None) for n in names):
        return []
    short = without_wrappers(filter(None, names))
    return [(short[name], "recorded") if name else (None, "none") for name in names]


def _parameter_shapes(checkpoint: CheckpointReader) -> dict[str, Shape]:
    """Of all that may be parameters, with a tied one under its first name."""
    firsts = {tensor.view: name for name, tensor in reversed(checkpoint._stored.items())}
    return {
        name: tensor.shape
        for name, tensor in checkpoint._stored.items()
        if firsts[tensor.view] == name and not name.endswith(_STATISTICS)
        if tensor.dtype.is_floating_point or tensor.dtype.is_complex
    }


def _shape_of(state: Mapping[str, Any]) -> Shape | None:
    """None if it has not been stepped, or keeps its state in factors."""
    shapes = {stored.shape for key, value in state.items() if key != "step" and (stored := as_stored(value))}
    return shapes.pop() if len(shapes) == 1 else None


def _inferred(
    wanted: list[Shape | None], shapes: dict[str, Shape], in_order: bool
) -> list[tuple[str | None, Evidence]]:
    counts, needed = Counter(shapes.values()), Counter(shape for shape in wanted if shape is not None)
    if not needed or not needed <= counts:  # then it is not the optimizer of these weights alone
        return [(None, "none")] * len(wanted)
    by_shape = {shape: name for name, shape in shapes.items() if counts[shape] == 1}
    earliest = _in_turn(wanted, list(shapes.items())) if in_order else []
    latest = _in_turn(wanted[::-1], list(shapes.items())[::-1])[::-1]
    named: list[tuple[str | None, Evidence]] = []
    for index, shape in enumerate(wanted):
        if shape in by_shape:
            named.append((by_shape[shape], "shape"))
        elif earliest and earliest[index] == latest[index]:
            named.append((earliest[index], "order"))
        else:
            named.append((None, "none"))
    return named


def _in_turn(wanted: list[Shape | None], listed: list[tuple[str, Shape]]) -> list[str]:
    """The first tensors that have these shapes in this order, or none."""
    remaining = iter(listed)
    names = [next((name for name, shape in remaining if each in (None, shape)), "") for each in wanted]
    return names if all(names) else []
