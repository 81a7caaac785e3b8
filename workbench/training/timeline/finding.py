"""Which entries of a folder are a run's checkpoints, and where in the run each one is."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from workbench.base.errors import WorkbenchError, quoted
from workbench.base.files import finish_commit
from workbench.checkpoints.datafile import DataFile, reading
from workbench.checkpoints.formats.paths import INDEX_NAME, is_side_file, looks_like_checkpoint
from workbench.checkpoints.layer_matching import natural
from workbench.checkpoints.reader import CheckpointReader, read_checkpoint
from workbench.training.resuming import runs
from workbench.training.resuming.latest import DAMAGED, is_checkpoint_folder
from workbench.training.resuming.runs import Progress
from workbench.training.timeline import logs

_WHOLE = r"(\d{1,15})(?!\.?\d)"
_EPOCH = re.compile(rf"(?<![a-z])(?:epoch|ep)[-_=]?{_WHOLE}", re.I)
_STEP = re.compile(rf"(?<![a-z])(?:steps?|iter|iteration)[-_=]?{_WHOLE}", re.I)
_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_RECOVERY = re.compile(r"recovery-\d+-\d+\.pth\.tar")  # timm's, which records the epoch as if it were over
_COPY = re.compile("best|last|latest|tmp|final")
_DEEPEST = 3  # as far as Lightning's lightning_logs/version_0/checkpoints


@dataclass
class Save:
    """One checkpoint. `number` is the one in its name, when nothing says what that counts."""

    path: Path
    progress: Progress
    metrics: dict[str, float]
    stamps: list[object]
    run: str | None
    replaced_runs: Sequence[str]
    number: int | None = None

    def open(self, *, ema: bool, key: str | None) -> CheckpointReader:
        checkpoint = read_checkpoint(self.path, ema=ema, key=key)
        if _stamps(checkpoint) != self.stamps:
            raise WorkbenchError(f"'{self.path}' was saved over after the timeline had found it. Make it again.")
        return checkpoint


@dataclass
class Saves:
    folder: Path
    saves: list[Save] = field(default_factory=list)
    skipped: dict[Path, str] = field(default_factory=dict)


def _stamps(checkpoint: CheckpointReader) -> list[object]:
    with reading(checkpoint.name):
        return [DataFile.at(file).stamp for file in checkpoint.files]


def described(paths: Iterable[Path], folder: Path, key: str | None, *, is_listed: bool) -> Saves:
    """A file with no weights, such as an optimizer's, is passed over unless the user has listed it."""
    found = Saves(folder)
    for path in paths:
        try:
            if _RECOVERY.fullmatch(path.name) and not is_listed:
                found.skipped[path] = f"'{path.name}' is from an unknown point within its epoch."
            elif _has_weights(checkpoint := read_checkpoint(path, key=key)) or is_listed:
                found.saves.append(_save(path, checkpoint))
        except WorkbenchError as error:
            found.skipped[path] = str(error)
    _number([save for save in found.saves if save.progress == Progress()], is_listed=is_listed)
    return found


def _has_weights(checkpoint: CheckpointReader) -> bool:
    root = checkpoint._contents.root
    is_optimizer = isinstance(root, Mapping) and "param_groups" in root and "state" in root
    return not is_optimizer and any(
        each.dtype.is_floating_point or each.problem for each in checkpoint._stored.values()
    )


def _number(saves: Sequence[Save], *, is_listed: bool) -> None:
    """Among names that differ only in numbers, the first whole one to vary counts the saves. resnet50's does not."""
    families = defaultdict(list)
    for save in saves:
        families[tuple(_NUMBER.split(save.path.name))].append(save)
    series = [family for family in families.values() if len(family) > 1]
    if len(series) > 1 and not is_listed:
        raise WorkbenchError(
            f"'{saves[0].path.parent}' holds several series, such as {quoted(each[0].path.name for each in series)}. "
            "Pass a list of the paths of one, in their order."
        )
    for family in series:
        columns = zip(*(_NUMBER.findall(save.path.name) for save in family), strict=True)
        counts = next((each for each in columns if len(set(each)) == len(each) and "".join(each).isdigit()), ())
        for save, count in zip(family, counts, strict=False):
            save.number = int(count)


def _save(path: Path, checkpoint: CheckpointReader) -> Save:
    recorded = (count if logs.is_count(count) else None for count in runs.recorded_progress(checkpoint))
    counts = zip(recorded, (_EPOCH.search(path.name), _STEP.search(path.name)), strict=True)
    progress = Progress(*(int(named[1]) if named and own is None else own for own, named in counts))
    if path.is_dir() and logs.is_count(step := logs.trainer_state(path).get("global_step")):
        progress = Progress(None, step)
    elif progress == Progress() and (path / "training_args.bin").exists() and (count := re.search(r"\d+$", path.name)):
        progress = Progress(None, int(count[0]))  # Trainer writes its state last
    position = runs.recorded_position(checkpoint)
    return Save(
        path,
        progress,
        logs.saved_metrics(checkpoint, path),
        _stamps(checkpoint),
        position.run if position else None,
        checkpoint.extras.get(runs.ORIGIN, {}).get("replaced_runs", ()) if position else (),
    )


def _entries(folder: Path) -> list[Path]:
    with reading(folder):
        finish_commit(folder)
        visible = (each for each in folder.iterdir() if not each.name.startswith(".") and each.suffix != DAMAGED)
        return sorted(visible, key=lambda each: natural(each.name))


def _may_be_save(path: Path) -> bool:
    try:
        with reading(path):
            if path.is_dir():  # one with a number may be half written, which is worth a word
                is_run = any(path.glob("checkpoint-*"))
                return not is_run and bool(is_checkpoint_folder(path) or _NUMBER.search(path.name))
            return bool(INDEX_NAME.fullmatch(path.name)) or (
                looks_like_checkpoint(path) and not is_side_file(path.name)
            )
    except WorkbenchError:
        return True  # opening it says what is wrong


def in_folder(folder: Path, key: str | None) -> Saves:
    """The checkpoints in the folder, or in the only folder under it that has any."""
    if not folder.is_dir():
        problem = "is a file" if folder.exists() else "does not exist"
        raise WorkbenchError(f"'{folder}' {problem}. Give the folder of a run's checkpoints, or a list of them.")
    level, skipped = [folder], dict[Path, str]()
    for _ in range(_DEEPEST + 1):
        found = [described(filter(_may_be_save, _entries(each)), each, key, is_listed=False) for each in level]
        if len(with_saves := [each for each in found if each.saves]) > 1:
            names = [str(each.folder) for each in with_saves]
            raise WorkbenchError(f"'{folder}' holds several runs: {quoted(names)}. Give one, or a list to join them.")
        if with_saves:
            return _without_replaced(with_saves[0])
        skipped |= {path: why for each in found for path, why in each.skipped.items()}
        level = [inner for each in level for inner in _entries(each) if inner.is_dir()]
    raise WorkbenchError(f"'{folder}' holds no checkpoint that can be read. {next(iter(skipped.values()), '')}".strip())


def _without_replaced(found: Saves) -> Saves:
    replaced = {run for save in found.saves for run in save.replaced_runs}
    for save in (save for save in found.saves if save.run in replaced):
        found.skipped[save.path] = f"'{save.path.name}' is from a run that the folder has since replaced."
    found.saves = [save for save in found.saves if save.run not in replaced]
    return found


@dataclass
class Order:
    """`groups` are the saves at each of the `positions`, which count the `axis`. `unplaced` ones do not say where."""

    axis: str
    positions: list[float]
    groups: list[list[Save]]
    unplaced: list[Save] = field(default_factory=list)


def _count(save: Save, axis: str) -> float | None:
    count: float | None = save.number if axis == "checkpoint" else getattr(save.progress, axis)
    return count


def _rising(groups: list[list[Save]]) -> Order | None:
    for axis in ("step", "epoch", "checkpoint"):
        counts = [count for group in groups if (count := _count(group[0], axis)) is not None]
        if len(counts) == len(groups) and counts == sorted(set(counts)):
            return Order(axis, counts, groups)
    return None


def _as_listed(groups: list[list[Save]]) -> Order:
    return _rising(groups) or Order("checkpoint", list(range(len(groups))), groups)


def from_list(paths: Sequence[Path], key: str | None) -> tuple[Saves, Order]:
    """In the list's order, with a run's folder standing for its checkpoints."""
    folders = {path: in_folder(path, key) for path in paths if _is_run(path)}
    found = described((path for path in paths if path not in folders), paths[-1].parent, key, is_listed=True)
    groups, unplaced = {save.path: [[save]] for save in found.saves}, list[Save]()
    for path, run in folders.items():
        order = in_order(run)
        groups[path], unplaced = order.groups, unplaced + order.unplaced
        found.skipped |= run.skipped
    listed = [group for path in paths for group in groups.get(path, ())]
    if not folders and not _rising(listed) and _is_one_series(found.saves):
        return found, in_order(found)
    return found, replace(_as_listed(listed), unplaced=unplaced)


def _is_run(path: Path) -> bool:
    """A folder of several checkpoints, or of the folder that has them."""
    with reading(path):
        if not path.is_dir() or (is_checkpoint_folder(path) and not any(path.glob("checkpoint-*"))):
            return False
        return sum(map(_may_be_save, _entries(path))) > 1 or any(path.glob("checkpoints/*"))


def _is_one_series(saves: Sequence[Save]) -> bool:
    """Names and contents agree on an order, so the list's own is that of a glob: 10, 100, 20."""
    numbered = sorted((save for save in saves if not _COPY.search(save.path.name)), key=lambda s: natural(s.path.name))
    order = _rising([[save] for save in numbered])
    is_counted = order and len(numbered) > 1 and all(_count(save, order.axis) is not None for save in saves)
    return bool(is_counted) and len({save.path.parent for save in saves}) == 1


def in_order(found: Saves) -> Order:
    """Along the count that most of the saves have. Of several at one place, a copy such as "best" comes last."""
    having = {
        axis: [save for save in found.saves if _count(save, axis) is not None]
        for axis in ("step", "epoch", "checkpoint")
    }
    axis = max(having, key=lambda each: len(having[each]))
    if not (saves := having[axis]) and len(found.saves) > 1:
        raise WorkbenchError(
            f"Neither the names nor the contents of {quoted(save.path.name for save in found.saves)} give a step or an "
            "epoch. Pass a list of the paths, in their order."
        )
    if not saves:
        return _as_listed([[save] for save in found.saves])
    dated = sorted({save.progress for save in saves if None not in save.progress})
    steps = [each.step or 0 for each in dated]
    if axis == "step" and len(steps) > 1 and (steps != sorted(steps) or steps[0] == steps[-1]):
        axis, saves = "epoch", having["epoch"]  # its steps start again in each epoch
    unplaced = [save for save in found.saves if _count(save, axis) is None]
    saves.sort(key=lambda save: bool(_COPY.search(save.path.name)))
    places = sorted({save.progress for save in saves}, key=Progress.sort_key)
    if axis == "epoch" and len(places) > len({place.epoch for place in places}):  # no one count runs through it all
        groups = [[save for save in saves if save.progress == place] for place in places]
        return Order("checkpoint", list(range(len(groups))), groups, unplaced)
    positions = sorted({count for save in saves if (count := _count(save, axis)) is not None})
    return Order(axis, positions, [[save for save in saves if _count(save, axis) == at] for at in positions], unplaced)
