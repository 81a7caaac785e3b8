"""Keeping a model's own `save_pretrained` truthful: what it writes comes back as this model, or does not load.

It is replaced only on a model that needs it: one with LoRA, shared tensors or int8 inputs, or that its config cannot
describe.
`Trainer` calls it for each checkpoint, so it writes even what `from_pretrained` must then reject.
"""

import copy
import functools
import inspect
import json
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from workbench.base.errors import WorkbenchError
from workbench.integrations import configs
from workbench.integrations.configs.fields import is_diffusers
from workbench.integrations.configs.ties import loses_ties
from workbench.integrations.configs.verdicts import ALTERNATIVES
from workbench.model.journal import Journal
from workbench.model.state.grids import HOOK
from workbench.model.state.lora_layer import adapters_of
from workbench.model.structure.tree import Layer, Tree
from workbench.surgery import merged_state
from workbench.surgery.merged_state import LoadsMerged
from workbench.tensors.ranks import rank

_SAVE, _LOAD = "save_pretrained", "_load_from_state_dict"
_CONFIG, _SET_ASIDE = "config.json", "config.unedited.json"


class SavePretrained:
    """Stands in for `save_pretrained` on one model. Pickled models name this class, so its fields must stay.

    `copies` writes a shared tensor once for each name, since the libraries refuse ties that the class does not know.
    `obstacle` says why the config does not describe the model.
    """

    copies, obstacle = True, ""  # as in the pickles of the first release

    def __init__(self, model: nn.Module, copies: bool = False, obstacle: str = "") -> None:
        self.model, self.copies, self.obstacle = model, copies, obstacle

    @property
    def _plain(self) -> "functools.partial[Any]":
        return functools.partial(getattr(type(self.model), _SAVE), self.model)

    @property
    def __signature__(self) -> inspect.Signature:
        """A diffusers pipeline passes on only the options that it finds here."""
        return inspect.signature(self._plain)

    def __deepcopy__(self, memo: dict[int, Any]) -> "SavePretrained":
        return SavePretrained(copy.deepcopy(self.model, memo), self.copies, self.obstacle)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle does not come to need this package for the sake of an obstacle alone."""
        has_our_layers = any(type(each).__module__.startswith("workbench.") for each in self.model.modules())
        if self.copies or has_our_layers or loses_ties(self.model):
            return SavePretrained, (self.model, self.copies, self.obstacle)
        return functools.partial, (self._plain.func, self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self.__signature__.bind(*args, **kwargs)
        options, accepted = call.arguments, call.signature.parameters
        obstacle = self.obstacle or merged_state.obstacle(self.model) or _int8_inputs(self.model)
        if obstacle and options.get("push_to_hub"):
            raise WorkbenchError(f"Nothing was saved or pushed. {_explained(obstacle)}")
        state = dict(self.model.state_dict() if options.get("state_dict") is None else options["state_dict"])
        journal = Journal(self.model)
        with journal.trial():
            if obstacle and "save_original_format" in accepted:
                options.setdefault("save_original_format", False)  # Trainer resumes by the model's own names
            if not obstacle and _has_lora(self.model):
                # Trainer loads shard by shard, and only a whole state dict can be taken apart again.
                resumable = "state_dict" in accepted and "max_shard_size" not in options
                state = merged_state.merged(self.model, state, journal, resumable=resumable)
                options.update({"max_shard_size": sys.maxsize} if resumable else {})
            state = _with_copies(state) if self.copies or loses_ties(self.model) else state
            if "state_dict" in accepted:
                options["state_dict"] = state
            # diffusers asks the model itself, and so does transformers if it is quantized.
            journal.set_attribute(self.model, "state_dict", lambda: dict(state))
            result = self._plain(*call.args, **call.kwargs)
        is_first_rank = rank() == 0
        if obstacle and options.get("is_main_process", is_first_rank):
            _bar_loading(self.model, Path(next(iter(options.values()))), _explained(obstacle))
        return result


def _explained(obstacle: str) -> str:
    return f"from_pretrained cannot bring this model back: {obstacle}. Use {ALTERNATIVES}."


def _bar_loading(model: nn.Module, folder: Path, reason: str) -> None:
    """Both libraries would draw the layers that they miss at random, and only log it."""
    if not (config := folder / _CONFIG).is_file():
        return
    if is_diffusers(model):
        config.replace(folder / _SET_ASIDE)
    else:  # from_pretrained rejects this as the name of the weights' file, and quotes it. Trainer does not read it.
        settings = json.loads(config.read_text(encoding="utf-8")) | {"transformers_weights": f"none. {reason}"}
        config.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
    warnings.warn(f"The weights are saved, and load into a model with the same edits. {reason}", stacklevel=3)


def _with_copies(state: dict[str, Any]) -> dict[str, Any]:
    seen = set()
    for name, value in state.items():
        if isinstance(value, Tensor) and not value.is_meta:
            if (place := (value.device, value.data_ptr())) in seen:
                state[name] = value.to("cpu", copy=True)
            seen.add(place)
    return state


def _has_lora(model: nn.Module) -> bool:
    return any(map(adapters_of, model.modules()))


def _int8_inputs(model: nn.Module) -> str:
    rounds = any(HOOK in module._forward_pre_hooks for module in model.modules())  # type: ignore[comparison-overlap]
    return "its layers round their inputs to int8, which only wb.save_pretrained() writes down" if rounds else ""


def _present(model: nn.Module) -> SavePretrained:
    found = vars(model).get(_SAVE)
    return found if isinstance(found, SavePretrained) else SavePretrained(model)


def _install(model: nn.Module, copies: bool, obstacle: str, journal: Journal) -> None:
    has_lora, present = _has_lora(model), _present(model)
    is_installed = vars(model).get(_SAVE) is present
    if not (copies or obstacle or has_lora or loses_ties(model) or _int8_inputs(model)):
        if is_installed:
            journal.delete_attribute(model, _SAVE)
    elif not is_installed or (present.copies, present.obstacle) != (copies, obstacle):
        journal.set_attribute(model, _SAVE, SavePretrained(model, copies, obstacle))
    if has_lora and _LOAD not in vars(model):
        journal.set_attribute(model, _LOAD, LoadsMerged(model))
    elif not has_lora and isinstance(vars(model).get(_LOAD), LoadsMerged):
        journal.delete_attribute(model, _LOAD)


def follow_verdicts(verdicts: Iterable[configs.Verdict], edit: str, tree: Tree, journal: Journal) -> None:
    """After a change of structure, which `edit` names. An obstacle keeps the name of the edit that it came with."""
    for verdict in verdicts:
        model = tree.layers[verdict.path].module
        present = _present(model)
        obstacle = present.obstacle
        if verdict.obstacle:
            obstacle = obstacle or f"after {edit}, its config cannot describe it, as {verdict.obstacle}"
        elif verdict.fits:
            obstacle = ""
        _install(model, present.copies, obstacle, journal)


def follow_int8_inputs(tree: Tree, journal: Journal) -> None:
    for layer in configs.configured(tree):
        if _int8_inputs(layer.module) or _SAVE in vars(layer.module):
            _install(layer.module, _present(layer.module).copies, _present(layer.module).obstacle, journal)


def save_copies(copies: Iterable[nn.Module], tree: Tree, journal: Journal) -> None:
    added = set(copies)
    for layer in configs.configured(tree):
        if not added.isdisjoint(layer.module.modules()):
            _install(layer.module, True, _present(layer.module).obstacle, journal)


def stop_saving_copies(layers: Iterable[Layer], journal: Journal) -> list[str]:
    chosen = [layer for layer in layers if _present(layer.module).copies]
    for layer in chosen:
        _install(layer.module, False, _present(layer.module).obstacle, journal)
    return [layer.path for layer in chosen]
