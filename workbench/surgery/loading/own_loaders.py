"""Loading that a model's own code has to do: extra state, quantized layers, and custom load functions."""

import copy
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from workbench.base.errors import WorkbenchError, describe_error, quoted
from workbench.checkpoints.extras import has_placeholder
from workbench.checkpoints.reader import CheckpointReader
from workbench.checkpoints.stored import StoredTensor
from workbench.model.journal import Journal
from workbench.model.journal.changes import Change
from workbench.model.structure.tree import Tree, join
from workbench.surgery.loading.places import Place
from workbench.surgery.loading.plan import Transfer


def _own_state(module: nn.Module) -> dict[str, Any]:
    state: dict[str, Any] = {}
    module._save_to_state_dict(state, "", False)
    return state


def computed_state(tree: Tree) -> dict[str, dict[str, Any]]:
    """By layer, the entries of the state dict that are neither parameters nor buffers."""
    found = {}
    for path, layer in tree.layers.items():
        kind = type(layer.module)
        if (kind._save_to_state_dict, kind.get_extra_state) != (
            nn.Module._save_to_state_dict,
            nn.Module.get_extra_state,
        ):
            held = {slot.key for slot in layer.tensors}
            if state := {key: value for key, value in _own_state(layer.module).items() if key not in held}:
                found[path] = state
    return found


class SetComputedState(Change):
    def __init__(self, module: nn.Module, state: dict[str, Any]) -> None:
        self.module, self.other = module, state

    def swap(self) -> None:
        current = _own_state(self.module)
        before = copy.deepcopy({key: current[key] for key in self.other})
        try:
            self._load(current | self.other)
        except BaseException:
            self._load(current | before)
            raise
        self.other = before

    def _load(self, state: dict[str, Any]) -> None:
        errors: list[str] = []
        tensors = {key: state[key] for key in self.other if isinstance(state[key], Tensor)}  # hooks may take some out
        self.module._load_from_state_dict(state, "", {"version": self.module._version}, False, [], [], errors)
        if errors:
            raise ValueError(errors[0])
        if any(each.itemsize == 1 or _quant_state(each) for each in self.module.parameters(recurse=False)):
            self._load_scales(tensors)

    def _load_scales(self, scales: dict[str, Tensor]) -> None:
        """Codes mean nothing without them, and the layers of bitsandbytes save scales that they do not load."""
        for name, codes in self.module.named_parameters(recurse=False):
            if earlier := _quant_state(codes):
                parts = {key: each.clone() for key, each in scales.items() if key.startswith(f"{name}.")}
                codes.quant_state = self.module.quant_state = earlier.from_dict(parts, codes.device)  # type: ignore[attr-defined]
        held = _own_state(self.module)
        for key, values in scales.items():
            if held[key].shape == values.shape:
                held[key].copy_(values)
        held = _own_state(self.module)
        if ignored := [key for key, values in scales.items() if not torch.equal(held[key], values.to(held[key]))]:
            raise ValueError(f"{type(self.module).__name__} saves {quoted(ignored)}, and does not load it")


def _quant_state(parameter: Tensor) -> Any:
    return getattr(parameter, "quant_state", None)


def computed_places(tree: Tree) -> dict[str, Place]:
    """A quantized layer's weights are computed entries, and count as its parameters."""
    return {
        join(path, key): Place((sum(leaf.numel() for leaf in leaves if isinstance(leaf, Tensor)),))
        for path, state in computed_state(tree).items()
        for key, value in state.items()
        for leaves in [value if isinstance(value, tuple) else [value]]
        if key != "_extra_state"
    }


def load_computed_state(
    tree: Tree,
    checkpoint: CheckpointReader,
    saved: dict[str, StoredTensor],
    dropped: Callable[[str], bool],
    journal: Journal,
) -> dict[str, Transfer]:
    """Hand each layer its computed entries, which are matched by their exact names and taken out of `saved`."""
    steps: dict[str, Transfer] = {}
    for path, present in computed_state(tree).items():
        names = {key: join(path, key) for key in present}
        state = {key: saved[name].read() for key, name in names.items() if name in saved}
        state |= {key: checkpoint._objects[name] for key, name in names.items() if name in checkpoint._objects}
        if len(state) < len(names) or any(map(dropped, names.values())):
            steps |= {name: Transfer(name, "missing") for name in names.values()}
            continue
        for name in [name for name in saved if f"{name}.".startswith(tuple(f"{own}." for own in names.values()))]:
            del saved[name]
        if has_placeholder(state):
            reason = "it holds an object that only running the file's code could rebuild"
            steps |= {name: Transfer(name, "skipped", [name], reason) for name in names.values()}
            continue
        try:
            journal.record(SetComputedState(tree.layers[path].module, copy.deepcopy(state)))
        except Exception as error:
            raise WorkbenchError(
                f"The layer {path!r} rejects its state from '{checkpoint.name}' ({describe_error(error)}). "
                "Leave it out with drop=."
            ) from error
        steps |= {name: Transfer(name, "loaded", [name]) for name in names.values()}
    return steps


def run_filter(function: Callable[..., Any], tensors: dict[str, Tensor], model: nn.Module) -> Mapping[str, Any]:
    """Call `function(state_dict, model)`, or `function(state_dict)` if it takes no more."""
    given: tuple[Any, ...] = (tensors, model)
    try:
        inspect.signature(function).bind(*given)
    except (TypeError, ValueError):
        given = (tensors,)
    try:
        result = function(*given)
    except Exception as error:
        raise WorkbenchError(f"filter_fn failed ({describe_error(error)}). Nothing was loaded.") from error
    if not isinstance(result, Mapping):
        raise WorkbenchError(f"filter_fn returned {type(result).__name__}. It must return the state dict to load.")
    return result


def run_loader(function: Callable[[nn.Module, str], Any], tree: Tree, path: Path) -> dict[str, Tensor]:
    """What `function(model, path)` writes into the model, which is then put back so that the journal can write it."""
    modules = [layer.module for layer in tree.layers.values()]
    tables = [(table, dict(table)) for one in modules for table in (one._parameters, one._buffers, one._modules)]
    before = {
        name: (slot.tensor, slot.tensor._version, slot.tensor.data, _copied(slot.tensor))
        for name, slot in tree.tensors.items()
    }
    try:
        with torch.no_grad():
            function(tree.root.module, str(path))
        written = {}
        for name, slot in Tree(tree.model).tensors.items():
            tensor, version, _, values = before.get(name, (None, 0, None, slot.tensor))
            now = _copied(slot.tensor)
            if now.is_meta:
                continue
            if slot.tensor is not tensor or tensor._version != version or not torch.equal(now, values):
                written[name] = now
        return written
    except Exception as error:
        raise WorkbenchError(
            f"The custom load function failed on '{path}' ({describe_error(error)}). The model is as it was."
        ) from error
    finally:
        for table, entries in tables:
            table.clear()
            table.update(entries)  # type: ignore[arg-type]
        for tensor, _, data, values in before.values():
            tensor.data = data.copy_(values)


def _copied(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.is_meta else tensor.detach().to("cpu", copy=True)
