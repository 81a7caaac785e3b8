"""What `assemble` is asked for, in its own form or torchdistill's, as a list of named parts."""

import difflib
import itertools
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from workbench.base.errors import WorkbenchError, did_you_mean, quoted
from workbench.model.structure.tree import Tree, join
from workbench.surgery.parts import checked_name, free_name, is_callable_layer

_CONFIG_KEYS = ("sequential", "adaptations", "frozen_modules")


class Part(NamedTuple):
    entry: str  # as the user wrote it
    name: str  # its path in the new model
    path: str | None  # its path in the original, or None for an adapter


def named_entries(parts: Any, adapters: Any) -> tuple[list[str], dict[str, Any]]:
    """Every entry as text: a module in the list becomes "+name", and goes among the adapters."""
    if not isinstance(parts, list | tuple) or not parts:
        raise WorkbenchError(f"assemble takes a list of paths and adapters, or a config dict, but got {parts!r}.")
    if adapters is not None and not isinstance(adapters, Mapping):
        raise WorkbenchError(f"adapters must be a dict from name to adapter, but it is {adapters!r}.")
    entries, known = [], dict(adapters or {})
    for number, entry in enumerate(parts, 1):
        if isinstance(entry, nn.Module):
            name = next((name for name, each in known.items() if each is entry), None)
            name = name or free_name(type(entry).__name__.lower(), known)
            known[name], entry = entry, f"+{name}"
        if not isinstance(entry, str):
            raise WorkbenchError(f"Entry {number} is {entry!r}. It must be a path, '+adapter' or a module.")
        entries.append(entry)
    return entries, known


def read_config(config: Mapping[str, Any]) -> tuple[list[str], dict[str, Any], list[str]]:
    """The entries, adapters and frozen names of a torchdistill model config. Its other keys serve other purposes."""
    for key in config:
        if key not in _CONFIG_KEYS and difflib.get_close_matches(str(key), _CONFIG_KEYS, cutoff=0.75):
            raise WorkbenchError(f"The config has the unknown key {key!r}.{did_you_mean(str(key), _CONFIG_KEYS)}")
    if not any(key in config for key in _CONFIG_KEYS):
        raise WorkbenchError(f"The config has none of {quoted(_CONFIG_KEYS)}. It has {quoted(config) or 'no keys'}.")
    frozen = config.get("frozen_modules") or []
    if not isinstance(frozen, list | tuple | set) or not all(isinstance(name, str) for name in frozen):
        raise WorkbenchError(f"frozen_modules must be a list of paths, but it is {frozen!r}.")
    listed = config.get("sequential")
    entries, adapters = named_entries(listed, config.get("adaptations")) if listed else ([], {})
    return entries, adapters, sorted(frozen)


def plain_path(path: str, tree: Tree) -> str:
    """A path with no negative index in it, as in torchdistill's "layer1.-1"."""
    found = ""
    for step in path.split("."):
        siblings = tree.layers[found].children if found in tree.layers else []
        if join(found, step) not in tree.layers and step.removeprefix("-").isdecimal():
            step = siblings[int(step)].name if -len(siblings) <= int(step) < len(siblings) else step
        found = join(found, step)
    return found


def plan(entries: list[str], tree: Tree, *, as_torchdistill: bool) -> list[Part]:
    """A name for each entry, in the order of running. Parts keep their nested names wherever that order allows."""
    parts = [part for number, entry in enumerate(entries, 1) for part in _parts_of(number, entry, tree)]
    if as_torchdistill:
        return _with_free_names(_grouped(parts))
    return _with_free_names([_between_neighbors(parts, index) for index in range(len(parts))])


def _parts_of(number: int, entry: str, tree: Tree) -> list[Part]:
    try:
        if entry.startswith("+"):
            return [Part(entry, ".".join(map(checked_name, entry[1:].split("."))), None)]
        layer = tree.layer(plain_path(entry, tree))
    except WorkbenchError as error:
        raise WorkbenchError(f"Entry {number}, {entry!r}: {error}") from error
    if is_callable_layer(layer.module):
        return [Part(entry, entry or "model", layer.path)]
    if not isinstance(layer.module, nn.ModuleList) or not layer.children:
        raise WorkbenchError(f"Entry {number}, {entry!r}, has no forward of its own. Name the layers inside it.")
    return [part for child in layer.children for part in _parts_of(number, child.path, tree)]


def _between_neighbors(parts: list[Part], index: int) -> Part:
    """An adapter between two parts of one container goes into that container."""
    part = parts[index]
    if part.path is not None or "." in part.name:
        return part
    sides = (reversed(parts[:index]), parts[index + 1 :])
    neighbors = [next((each.name for each in side if each.path is not None), "") for side in sides]
    shared = _common_start(*(name.split(".")[:-1] for name in neighbors))
    return part._replace(name=".".join([*shared, part.name]))


def _common_start(one: list[str], other: list[str]) -> list[str]:
    return [step for step, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def _grouped(parts: list[Part]) -> list[Part]:
    """torchdistill runs all the parts of a container together, where the first of them is listed."""
    first: dict[tuple[str, ...], int] = {}
    keys = []
    for index, part in enumerate(parts):
        *route, _ = part.name.split(".")
        keys.append([first.setdefault(tuple(route[: n + 1]), index) for n in range(len(route))] + [index])
    ordered = [parts[key[-1]] for key in sorted(keys)]
    if ordered != parts:
        warnings.warn(
            f"As in torchdistill, the parts of one container run together, so the order is "
            f"{quoted((part.entry for part in ordered), 30)}. Pass a list, not a config, to keep your own order.",
            stacklevel=6,
        )
    return ordered


def _with_free_names(parts: list[Part]) -> list[Part]:
    """A name that comes up again, or a container that is entered again, gets a suffix."""
    taken: dict[str, set[str]] = {}
    opened: list[tuple[str, str]] = []  # the containers that the last part is in: wanted name, and path
    named = []
    for part in parts:
        steps = part.name.split(".")
        kept = len(_common_start([wanted for wanted, _ in opened], steps[:-1]))
        del opened[kept:]
        for step in steps[kept:]:
            parent = opened[-1][1] if opened else ""
            name = free_name(step, taken.setdefault(parent, set()))
            taken[parent].add(name)
            opened.append((step, join(parent, name)))
        named.append(part._replace(name=opened.pop()[1]))
    return named
