"""Running a model on the meta device, quickly and past code that looks at its inputs.

Most meta operators work out a shape slowly, in Python. A deep model asks the same few questions in every block, so
each is answered once. And models branch on masks and positions, so whatever follows from the inputs alone is also
worked out for real, to answer `.item()` and the like.
"""

import contextvars
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from workbench.base.torch_private import pytree
from workbench.tensors.dispatch import Intercept

_SETTINGS = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
_LARGEST_REAL = 1 << 22  # elements
_is_active = contextvars.ContextVar("is_active", default=False)


@contextmanager
def weightless_run() -> Iterator[None]:
    """Enter it before any mode that watches operators, so that those still see every call."""
    if _is_active.get():
        yield
        return
    token = _is_active.set(True)
    try:
        with Intercept(_Answers().run), _RealLiterals():
            yield
    finally:
        _is_active.reset(token)


class _RealLiterals(TorchFunctionMode):
    """PyTorch turns a Python list into a meta tensor with no operator, so its values would be lost on the way."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.__getitem__:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(map(_is_literal, index)):
                return func(args[0], tuple(torch.tensor(i, device="cpu") if _is_literal(i) else i for i in index))
        elif func in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")) == "meta":
            has_tensors = any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(args))
            return func(*args, **kwargs | {"device": "meta" if has_tensors else "cpu"}).to("meta")
        return func(*args, **kwargs)


def _is_literal(index: object) -> bool:
    return type(index) is list and bool(index) and all(isinstance(item, int) for item in index)


class _Unknown(Exception):
    pass


class _Answers:
    def __init__(self) -> None:
        self._shapes: dict[Hashable, tuple[torch.Size, tuple[int, ...], torch.dtype] | None] = {}
        self._real: dict[int, tuple[Tensor, object]] = {}  # by the id of a meta tensor, for as long as that lives

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        real = None
        if not (args and isinstance(args[0], Tensor) and args[0].is_meta and id(args[0]) not in self._real):
            with suppress(_Unknown):
                real = self._with_values(args), {name: self._with_values(value) for name, value in kwargs.items()}
        if real is None:
            return self._without_values(operator, args, kwargs)
        try:
            result = operator(*args, **kwargs)
        except (RuntimeError, NotImplementedError):  # the result, or its shape, depends on values
            values = operator(*real[0], **real[1])
            if (kwargs.get("device") or torch.device("meta")).type != "meta":
                return values
            result = pytree.tree_map_only(Tensor, lambda tensor: tensor.to("meta"), values)
            return self._note(result, values)
        tensors = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor) and leaf.is_meta]
        if tensors and "empty" not in operator.__name__ and all(each.numel() <= _LARGEST_REAL for each in tensors):
            self._note(result, operator(*real[0], **real[1]))
        return result

    def _note(self, result: Any, values: Any) -> Any:
        for tensor, real in zip(pytree.tree_leaves(result), pytree.tree_leaves(values), strict=True):
            if isinstance(tensor, Tensor):
                self._real[id(tensor)] = real, weakref.ref(tensor, partial(self._real.pop, id(tensor)))
        return result

    def _with_values(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_meta:
            if id(value) not in self._real:
                raise _Unknown
            return self._real[id(value)][0]
        if isinstance(value, list | tuple):
            return [self._with_values(item) for item in value]
        return torch.device("cpu") if isinstance(value, torch.device) and value.type == "meta" else value

    def _without_values(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("its code reads a value that depends on the weights, and on the meta device it has none")
        if operator.__name__.startswith("_grouped_mm") and args[0].dtype == torch.float32:
            # Experts run in float32 on a real device, but the meta kernel takes only half precision.
            halves = pytree.tree_map_only(
                Tensor, lambda each: each.bfloat16() if each.is_floating_point() else each, args
            )
            return operator(*halves, **kwargs).float()
        try:
            question = (operator, _describe(args), _describe(list(kwargs.items())))
        except _Unknown:
            question = None
        if (found := self._shapes.get(question)) is not None:
            return torch.empty_strided(found[0], found[1], dtype=found[2], device="meta")
        result, schema = operator(*args, **kwargs), operator._schema
        if schema.is_mutable:
            self._forget(result)
        elif question is not None and question not in self._shapes:
            is_new = not any(each.alias_info for each in schema.returns)
            is_plain = type(result) is Tensor and result.is_meta and result.layout == torch.strided
            self._shapes[question] = (result.shape, result.stride(), result.dtype) if is_new and is_plain else None
        return result

    def _forget(self, written: Any) -> None:
        """Something unknown went into this tensor, and so into its views."""
        if id(written) in self._real:
            address = self._real[id(written)][0].untyped_storage().data_ptr()
            for key, (real, _) in list(self._real.items()):
                if real.untyped_storage().data_ptr() == address:
                    self._real.pop(key, None)


def _describe(value: Any) -> Any:
    if isinstance(value, _SETTINGS):
        return type(value), value  # or 1, 1.0 and True would be equal
    if type(value) in (Tensor, torch.nn.Parameter) and value.is_meta and value.layout == torch.strided:
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_describe, value))
    raise _Unknown
