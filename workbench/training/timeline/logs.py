"""The metrics of a run: those in its checkpoints, and those in the logs of Trainer, timm and Lightning."""

import csv
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, TypeGuard

from workbench.checkpoints.extras import Extras
from workbench.checkpoints.reader import CheckpointReader
from workbench.training.resuming.runs import Progress

_STATE = "trainer_state.json"
Curves = dict[str, dict[float, float]]  # by name, and then by step or epoch
_NO_METRIC = re.compile(r"epoch|step|global_step|iteration|.*version|best_.*|.*_(runtime|per_second)|total_flos")


def is_count(value: Any) -> TypeGuard[Any]:
    """Of steps or epochs: finite, and small enough for a float to tell it from the next."""
    return type(value) in (int, float) and abs(value) < 2**53


def _numbers(entries: Mapping[Any, Any]) -> dict[str, float]:
    return {
        name: float(value)
        for name, value in entries.items()
        if (type(value) is float or is_count(value)) and isinstance(name, str) and not _NO_METRIC.fullmatch(name)
    }


def _mappings(values: Any) -> list[Mapping[Any, Any]]:
    values = values.values() if isinstance(values, Mapping) else values if isinstance(values, list) else ()
    return [each for each in values if isinstance(each, Mapping)]


def saved_metrics(checkpoint: CheckpointReader, path: Path) -> dict[str, float]:
    entries = checkpoint.extras._entries.items()  # a lookup would read an optimizer's state
    small = {k: v for k, v in entries if k in ("metrics", "callbacks") or not isinstance(v, Mapping | list | tuple)}
    extras = Extras(small, checkpoint.name).as_data()
    found = _numbers(extras)
    for metrics in _mappings([extras.get("metrics")]):
        found |= _numbers(metrics)
    # Lightning's `current_score` is that of the last checkpoint to rank, which last.ckpt need not be.
    for callback in _mappings(extras.get("callbacks")):
        for scores in _mappings([callback.get("best_k_models")]):
            own = [score for name, score in scores.items() if PureWindowsPath(name).name == path.name]
            found |= _numbers({str(callback.get("monitor")): own[0]}) if own else {}
    return found


def trainer_state(folder: Path) -> Mapping[str, Any]:
    """Empty if there is none, or it is half written."""
    try:
        state = json.loads((folder / _STATE).read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return state if isinstance(state, dict) else {}


def _csv_rows(path: Path) -> list[dict[str, float]]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")[:-1]  # the last may be half written
        rows = csv.DictReader(lines, skipinitialspace=True)
        return [{name: x for name, text in row.items() if (x := _parsed(text)) is not None} for row in rows]
    except (OSError, ValueError, csv.Error):
        return []


def _parsed(text: Any) -> float | None:
    try:
        return float(text)
    except (TypeError, ValueError):
        return None


def logged_metrics(folder: Path, saves: Sequence[tuple[Path, Progress]], axis: str, notes: list[str]) -> Curves:
    """From the log that counts the same `axis` as the checkpoints. `notes` is told of a log that gives nothing."""
    for log, curves, lack in _logs(folder, saves, axis):
        if curves:
            return curves
        if log.is_file():
            notes.append(f"No metrics were read from '{log}': {lack}.")
    return {}


def _logs(folder: Path, saves: Sequence[tuple[Path, Progress]], axis: str) -> Iterator[tuple[Path, Curves, str]]:
    no_table = f"it needs a header with the column '{axis}' on its first line, commas, and rows of numbers"
    if axis == "epoch":
        yield folder / "summary.csv", _curves(_csv_rows(folder / "summary.csv"), axis), no_table
    if axis != "step":
        return
    for path, _ in reversed(saves):
        if (history := trainer_state(path).get("log_history")) == []:  # nothing has been logged yet
            break
        yield path / _STATE, _curves(_mappings(history), axis), "it is half written, or is not as Trainer writes it"
    log = (folder.resolve().parent if folder.resolve().name == "checkpoints" else folder) / "metrics.csv"
    # Lightning logs before it counts a step.
    rows = [row | {"step": row["step"] + 1} for row in _csv_rows(log) if "step" in row]
    begun = {row["epoch"]: row["step"] for row in reversed(rows) if "epoch" in row}
    if all(at.epoch is None or (at.step or 0) <= begun.get(at.epoch + 1, math.inf) for _, at in saves):
        yield log, _curves(rows, axis), no_table
    else:
        yield log, {}, "it counts steps unlike the checkpoints, as Lightning does with several optimizers"


def _curves(rows: Iterable[Mapping[str, Any]], axis: str) -> Curves:
    curves: Curves = defaultdict(dict)
    for row in rows:
        if is_count(at := row.get(axis)):
            for name, value in _numbers(row).items():
                curves[name][int(at) if at == int(at) else at] = value
    return dict(curves)
