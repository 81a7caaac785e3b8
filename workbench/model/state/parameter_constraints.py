"""Constraints on parameters, which hold through the step of any optimizer.

The values sit in a plain attribute of each module that owns the parameter, so the state dict and the forward pass are
untouched, and a copy or a pickle brings its own. One pair of global optimizer hooks serves them all.
"""

import functools
import weakref
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from workbench.model.state.constraints import CONSTRAINTS, Constraint, ModuleKey, V, constraint_named
from workbench.model.state.step_hooks import uncompiled
from workbench.model.structure.tree import Tree
from workbench.tensors.chunks import has_values
from workbench.tensors.shards import is_sharded, local, refuse_flattened_step


class ParameterConstraint(Constraint[V]):
    goes_first: ClassVar[bool] = False  # after a step, before the other kinds
    survives_averaging: ClassVar[bool] = True  # if not, an EMA copy is left as it is
    projects_in_backward: ClassVar[bool] = False  # `project_gradients` is applied to each gradient as it arrives
    when_settled: ClassVar[str] = ""  # a note on what `settled` did, which may name the {owners}

    def __init__(self) -> None:
        # A notebook's cell may define the kind again, and the models that have it must stay constrained.
        holders: weakref.WeakSet[Holder[V]] = getattr(CONSTRAINTS.get(self.name), "_holders", weakref.WeakSet())
        super().__init__()
        self._attribute = f"_workbench_{self.name}"
        self._holders = holders

    @abstractmethod
    def cut(self, value: V, kept: Mapping[int, Tensor]) -> V:
        """The value once its parameter has only these indices along these axes."""

    @abstractmethod
    def grown(self, value: V, shape: torch.Size) -> V:
        """The value once its parameter has grown to this shape. The new entries are free."""

    def reshaped(self, value: V, shape: torch.Size) -> V | None:
        """The value once its parameter has been given new contents of another shape, or None to drop it."""
        return None

    def settled(self, value: V, tensor: Tensor) -> tuple[V, Tensor] | None:
        """Once an edit has written or resized the parameter: a new value and new contents, if it needs them."""
        return None

    def project(self, tensors: Sequence[Tensor], values: Sequence[V]) -> None:
        """Move the tensors, in place, to the nearest values that are allowed. Needed with `restricts_values`."""

    def project_gradients(self, parameters: Sequence[Tensor], values: Sequence[V]) -> None:
        """Take out of their gradients what `project` would undo."""

    def before_step(self, optimizer: Optimizer) -> None:
        pass

    def after_step(self, optimizer: Optimizer) -> None:
        self.project(*self.stepped_by(optimizer))

    def installed(self, parameter: Tensor | None, value: V) -> None:
        """A value has been put on a module, or has arrived with a copy of one."""

    def removed(self, value: V) -> None:
        """A value has left its module."""

    def owners(self, tree: Tree) -> Mapping[str, Tensor]:
        return tree.parameters

    def places(self, tree: Tree, owner: Tensor) -> list[ModuleKey]:
        # On every owner of a tied tensor, so that the value outlives any one of them.
        return [(slot.module, slot.key) for slot in tree.aliases.get(id(owner), [])]

    def on(self, module: nn.Module) -> dict[str, V]:
        holder: Holder[V] | None = vars(module).get(self._attribute)
        return dict(holder.values) if holder else {}

    def put(self, module: nn.Module, values: Mapping[str, V]) -> None:
        if (holder := vars(module).pop(self._attribute, None)) is not None:
            self._holders.discard(holder)
            for value in holder.values.values():
                self.removed(value)
        if values:
            vars(module)[self._attribute] = Holder({"parameters": module._parameters, self.name: dict(values)})

    def active(self) -> Iterator[tuple[Tensor, V]]:
        """Each constrained parameter of every model in this process."""
        for holder in list(self._holders):
            for key, value in holder.values.items():
                parameter = holder.parameters.get(key)
                if parameter is not None and self.fits(value, parameter) and has_values(local(parameter)):
                    yield parameter, value

    def stepped_by(self, optimizer: Optimizer) -> tuple[list[Tensor], list[V]]:
        refuse_flattened_step(
            optimizer, ((each.parameters, key) for each in list(self._holders) for key in each.values)
        )
        stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        found = {parameter: value for parameter, value in self.active() if id(parameter) in stepped}
        return list(found), list(found.values())


class Holder(Generic[V]):
    """One kind's values for the parameters of one module. It works for as long as it is alive and on that module.

    Pickled models name this class. Its state is the module's parameters, and the values under their kind's name.
    """

    def __init__(self, state: dict[str, Any]) -> None:
        self.__setstate__(state)

    def __getstate__(self) -> dict[str, Any]:
        return {"parameters": self.parameters, self._kind: self.values}

    def __setstate__(self, state: dict[str, Any]) -> None:
        [self._kind] = state.keys() - {"parameters"}
        # The dict of parameters, not the module: a cycle would delay freeing the model.
        self.parameters: Mapping[str, Tensor | None] = state["parameters"]
        self.values: dict[str, V] = state[self._kind]
        kind = constraint_named(self._kind)
        assert isinstance(kind, ParameterConstraint)
        _install_hooks()
        kind._holders.add(self)
        for key, value in self.values.items():
            kind.installed(parameter := self.parameters.get(key), value)
            if kind.projects_in_backward and parameter is not None and not is_sharded(parameter):
                _GradientHook(kind, self, key).register(parameter)


class _GradientHook:
    """For clipping, and for an update that no optimizer of PyTorch makes. It ends with its holder."""

    def __init__(self, kind: ParameterConstraint[Any], holder: Holder[Any], key: str) -> None:
        self._kind, self._holder, self._key = kind, weakref.ref(holder), key

    def register(self, parameter: Any) -> None:
        """PyTorch's own method refuses a frozen parameter, which may train later."""
        hooks = parameter._post_accumulate_grad_hooks or OrderedDict()
        for key in [key for key, each in hooks.items() if isinstance(each, _GradientHook) and not each._live_holder()]:
            del hooks[key]
        hooks[id(self)] = self
        parameter._post_accumulate_grad_hooks = hooks

    def _live_holder(self) -> Holder[Any] | None:
        holder = self._holder()
        return holder if holder is not None and holder in self._kind._holders else None

    def __call__(self, parameter: Tensor) -> None:
        _project_gradient(self._kind, self._live_holder(), self._key, parameter)


@uncompiled
def _project_gradient(kind: ParameterConstraint[Any], holder: Holder[Any] | None, key: str, parameter: Tensor) -> None:
    if holder is None or holder.parameters.get(key) is not parameter or (gradient := parameter.grad) is None:
        return
    is_plain = has_values(gradient) and not gradient.is_sparse and not gradient.requires_grad
    if is_plain and kind.fits(holder.values[key], parameter):
        kind.project_gradients([parameter], [holder.values[key]])


def parameter_constraints() -> list[ParameterConstraint[Any]]:
    kinds = (kind for kind in CONSTRAINTS.values() if isinstance(kind, ParameterConstraint))
    return sorted(kinds, key=lambda kind: not kind.goes_first)


def _in_use() -> list[ParameterConstraint[Any]]:
    return [kind for kind in parameter_constraints() if kind._holders]


_final_hooks: list[Any] = []


@functools.cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(lambda optimizer, *_: _finish_step(optimizer) if _in_use() else None)
    for handle in _final_hooks:
        handle.hooks_dict_ref().move_to_end(handle.id)


def register_final_step_hook(hook: Callable[..., None]) -> None:
    """A hook on every optimizer's step that runs once the constraints have been applied."""
    _final_hooks.append(register_optimizer_step_post_hook(hook))


@uncompiled
def _start_step(optimizer: Optimizer) -> None:
    for kind in _in_use():
        kind.before_step(optimizer)


@uncompiled
def _finish_step(optimizer: Optimizer) -> None:
    for kind in _in_use():
        kind.after_step(optimizer)


def _before_step(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    if not _in_use():  # so that a compiled step of a free model is not split
        return None
    _start_step(optimizer)
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is None or not isinstance(optimizer, torch.optim.LBFGS):
        return None
    return (args[0],), {**kwargs, "closure": _projected(closure, optimizer)}


def _projected(closure: Callable[[], Any], optimizer: Optimizer) -> Callable[[], Any]:
    """L-BFGS evaluates the model many times within a step, and each time must see only what is allowed."""
    stepped = [(kind, *kind.stepped_by(optimizer)) for kind in _in_use()]

    def evaluate() -> Any:
        for kind, parameters, values in stepped:
            kind.project(parameters, values)
        loss = closure()
        for kind, parameters, values in stepped:
            kind.project_gradients(parameters, values)
        return loss

    return evaluate
