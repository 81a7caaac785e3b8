"""Keeping `save_pretrained` working on blocks that share parameters. It refuses ties that the class does not know."""

import inspect
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from workbench.integrations import configs
from workbench.model.journal import Journal
from workbench.model.structure.tree import Layer, Tree

_METHOD = "save_pretrained"


class SavesCopies:
    """Stands in for `save_pretrained` on one model, and writes a shared tensor once for each of its names.

    Pickled models name this class, so it must stay as it is.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        plain = getattr(type(self.model), _METHOD)
        call = inspect.signature(plain).bind(self.model, *args, **kwargs)
        state, seen = dict(call.arguments.get("state_dict") or self.model.state_dict()), set()
        for name, value in state.items():
            if isinstance(value, Tensor) and not value.is_meta:
                if (place := (value.device, value.data_ptr())) in seen:
                    state[name] = value.to("cpu", copy=True)
                seen.add(place)
        call.arguments["state_dict"] = state
        return plain(*call.args, **call.kwargs)


def save_copies(copies: Iterable[nn.Module], tree: Tree, journal: Journal) -> None:
    added = set(copies)
    for layer in configs.configured(tree):
        plain = getattr(type(layer.module), _METHOD, None)
        takes_tensors = plain is not None and "state_dict" in inspect.signature(plain).parameters
        if takes_tensors and _METHOD not in vars(layer.module) and not added.isdisjoint(layer.module.modules()):
            journal.set_attribute(layer.module, _METHOD, SavesCopies(layer.module))


def stop_saving_copies(layers: Iterable[Layer], journal: Journal) -> list[str]:
    chosen = [layer for layer in layers if isinstance(vars(layer.module).get(_METHOD), SavesCopies)]
    for layer in chosen:
        journal.delete_attribute(layer.module, _METHOD)
    return [layer.path for layer in chosen]
