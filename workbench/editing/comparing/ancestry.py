"""Which layers and channels of the unedited model those of the present one come from, read off the history."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from workbench.analysis.channels.tracing.fields import survivors
from workbench.analysis.channels.tracing.tracer import OutputTracer
from workbench.analysis.channels.units import Units
from workbench.base.errors import WorkbenchError
from workbench.editing.comparing.recording import Recording
from workbench.editing.history import Entry
from workbench.model.journal.changes import Change, Resize, SetChild, SetChildren
from workbench.model.running.context import ModelContext
from workbench.model.running.example import Example
from workbench.model.running.observing import observing
from workbench.model.running.runnable import RunnableModel
from workbench.model.structure.tree import Layer, Tree, join, unwrap


class Ancestry:
    """`origins` maps present paths to unedited ones. `kept` has the indices that cuts left, by unedited name."""

    def __init__(self, tree: Tree, entries: Sequence[Entry]) -> None:
        changes = [change for entry in entries for change in entry.changes]
        self._children: dict[nn.Module, dict[str, nn.Module | None]] = {}
        self._replaced: dict[nn.Module | None, nn.Module] = {}
        for change in reversed(changes):
            if isinstance(change, SetChildren):
                self._children[change.parent] = dict(change.other)
            elif isinstance(change, SetChild):
                children = self._children.setdefault(change.parent, dict(change.parent._modules))
                self._replaced[children.get(change.key)], children[change.key] = change.other, change.other
        self._modules: dict[str, nn.Module] = {}
        self._places: dict[nn.Module, list[str]] = defaultdict(list)
        self._add("", tree.model, ())
        self.origins: dict[str, str] = {}
        for path, layer in tree.layers.items():
            if (origin := self._origin(layer)) is not None:
                self.origins[path] = origin
        self.kept: dict[str, dict[int, Tensor]] = {}
        self._shapes: dict[str, torch.Size] = {}
        self._follow_cuts(changes)

    def _add(self, path: str, module: nn.Module, above: tuple[nn.Module, ...]) -> None:
        module = self._modules[path] = unwrap(module)
        self._places[module].append(path)
        for key, child in self._children.get(module, module._modules).items():
            if child is not None and child not in (*above, module):
                self._add(join(path, key), child, (*above, module))

    def _origin(self, layer: Layer) -> str | None:
        if layer.parent is None:
            return ""
        module, parent = layer.module, self.origins.get(layer.parent.path)
        for _ in self._replaced:  # a replacement stands for what it replaced
            if module in self._places or module not in self._replaced:
                break
            module = unwrap(self._replaced[module])
        namesake = None if parent is None else join(parent, layer.name)
        if places := self._places.get(module):
            beside = (path for path in places if path.rpartition(".")[0] == parent)
            return namesake if namesake in places else next(beside, places[0])
        is_in_replacement = layer.parent.module not in self._places
        return namesake if is_in_replacement and namesake in self._modules else None

    def _follow_cuts(self, changes: Sequence[Change]) -> None:
        names = defaultdict(list)
        for path, module in self._modules.items():
            for key, tensor in (*module._parameters.items(), *module._buffers.items()):
                names[id(tensor)].append(join(path, key))
        lost = set()  # the axes whose indices no longer say where a value came from
        for change in (each for each in changes if isinstance(each, Resize)):
            for name in names[id(change.tensor)]:
                self._shapes.setdefault(name, change.other.shape)
                kept = self.kept.setdefault(name, {})
                for axis, indices in (change.kept or {}).items():
                    if change.other.shape[axis] != (len(kept[axis]) if axis in kept else self._shapes[name][axis]):
                        lost.add((name, axis))  # it grew in between
                    elif (name, axis) not in lost:
                        kept[axis] = kept[axis][indices] if axis in kept else indices
        for name, axis in lost:
            self.kept[name].pop(axis, None)

    def starts_from(self, tree: Tree) -> bool:
        """Whether that model has the layers and the widths that this one had."""
        shapes = ((tree.tensors.get(name), shape) for name, shape in self._shapes.items())
        return tree.layers.keys() == self._modules.keys() and all(s and s.tensor.shape == shape for s, shape in shapes)

    def mark_kept(self, uncut: Recording, example: Example) -> None:
        """Note on each call of the uncut model, which must be in place, the part of its outputs that is left."""
        if not any(self.kept.values()):
            return
        runnable = RunnableModel.of(ModelContext(uncut.tree.model, example.inputs, example.forward), uncut.tree, "")
        tracer = OutputTracer(runnable)
        try:
            with observing(runnable.model):
                tracer.run()
        except (WorkbenchError, RuntimeError):
            return  # the narrower layers are then listed as not compared
        units = Units(tracer.ledger)
        gone = np.zeros(units.count, bool)
        for axis in tracer.ledger.axes:
            if (kept := self.kept.get(axis.tensor, {}).get(axis.dim)) is not None:
                gone[np.delete(units.of[axis.start : axis.stop], kept.numpy())] = True
        labels, seen = gone[units.of], Counter[nn.Module]()
        for call in uncut.calls:
            traced, number = tracer.outputs.get(call.layer.module, []), seen[call.layer.module]
            seen[call.layer.module] += 1
            if number < len(traced) and len(traced[number]) == len(call.outputs):
                for output, fields in zip(call.outputs, traced[number], strict=True):
                    stays = survivors(fields, labels).items()
                    fitting = ((axis, flags) for axis, flags in stays if output.shape[axis:][:1] == flags.shape)
                    call.kept.append({axis: torch.from_numpy(np.flatnonzero(flags)) for axis, flags in fitting})
