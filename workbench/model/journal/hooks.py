"""Hooks that an edit puts on a layer, as changes that can be undone."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn

from workbench.model.journal import Journal
from workbench.model.journal.changes import ABSENT, SetItem


class SetHook(SetItem):
    """An entry in one of a module's tables of hooks. Its key is text, so it cannot meet PyTorch's numbered ones."""

    def __init__(self, module: nn.Module, table: str, key: str, value: Any) -> None:
        super().__init__(getattr(module, table), key, value)
        self.module, self.table = module, table

    def swap(self) -> None:
        super().swap()
        if self.key in self.mapping and isinstance(self.mapping, OrderedDict):
            self.mapping.move_to_end(self.key, last=False)  # the user's own hooks should see the edited layer


def set_forward_hook(module: nn.Module, key: str, hook: Callable[..., Any] | None, journal: Journal) -> None:
    """A hook that takes keywords too, and also runs if the layer raises. None takes it off."""
    for table in ("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"):
        _set(module, table, key, hook if table == "_forward_hooks" else hook and True, journal)


def set_pre_hook(module: nn.Module, key: str, hook: Callable[..., Any] | None, journal: Journal) -> None:
    _set(module, "_forward_pre_hooks", key, hook, journal)


def _set(module: nn.Module, table: str, key: str, value: Any, journal: Journal) -> None:
    if getattr(module, table).get(key) is not value:
        journal.record(SetHook(module, table, key, ABSENT if value is None else value))
