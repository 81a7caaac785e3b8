"""Stored tensors in the layout of a transformers model's modules, or of its files. Values are converted when read."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from workbench.checkpoints.foreign.counterparts import Counterparts, joint_encoding
from workbench.checkpoints.foreign.from_gguf import architecture_of
from workbench.checkpoints.foreign.pairing import pair_foreign
from workbench.checkpoints.sharded.files import InFile
from workbench.checkpoints.stored import Shape, StoredTensor, Unreadable
from workbench.integrations.key_conversions import Conversion, ConversionPlan, plan_to_files, plan_to_modules
from workbench.model.structure.tree import Tree, is_saved


@dataclass
class Converted:
    tensors: dict[str, StoredTensor]
    sources: dict[str, list[str]]  # for each of `tensors`, the old names that it comes from
    rearranged: dict[str, str] = field(default_factory=dict)  # what was done to those that are more than renamed
    failures: dict[str, str] = field(default_factory=dict)


def in_module_layout(
    tree: Tree, saved: Mapping[str, StoredTensor], shapes: Mapping[str, Shape] | None = None
) -> Converted:
    """`saved` as `from_pretrained` would hand it to the model. `shapes` stands in for the model's state dict."""
    shapes = shapes or {name: tuple(slot.tensor.shape) for name, slot in tree.tensors.items() if is_saved(slot)}
    native = in_layout_of(Counterparts(shapes, tree), converted(saved, ConversionPlan()))
    plan = plan_to_modules(tree, _on_meta(native.tensors), shapes, architecture_of(native.tensors))
    result = _chained(native, converted(native.tensors, plan))
    for key in (*plan.renames, *(key for conversion in plan.conversions for key in conversion.inputs)):
        result.failures.pop(key, None)
    return result


def in_layout_of(other: Counterparts, given: Converted) -> Converted:
    """With what a GGUF or ONNX file holds under other names, or in other layouts, as `other` holds it."""
    found, failures = pair_foreign(given.tensors, other)
    result, new_names = Converted({}, {}, failures=failures), {key: new for new in found for key in found[new].sources}
    for key, tensor in given.tensors.items():
        if (new := new_names.get(key)) is None:
            result.tensors[key], result.sources[key] = tensor, [key]
        else:
            result.sources[new], result.tensors[new], result.rearranged[new] = found[new]
    return _chained(given, result)


def _chained(first: Converted, second: Converted) -> Converted:
    sources = {new: [old for key in keys for old in first.sources[key]] for new, keys in second.sources.items()}
    earlier = {new: how for new, keys in second.sources.items() if (how := first.rearranged.get(keys[0]))}
    failures = {old: why for key, why in second.failures.items() for old in first.sources[key]}
    return Converted(second.tensors, sources, earlier | second.rearranged, first.failures | failures)


def in_file_layout(tree: Tree, tensors: Mapping[str, StoredTensor]) -> Converted:
    """A model's `tensors` as `save_pretrained` would write them. Other models' tensors stay as they are."""
    return converted(tensors, plan_to_files(tree, _on_meta(tensors)))


def _on_meta(tensors: Mapping[str, StoredTensor]) -> dict[str, Tensor]:
    # Quantized tensors are read as floats.
    dtypes = {each.dtype: torch.float32 if "torch.q" in str(each.dtype) else each.dtype for each in tensors.values()}
    return {name: torch.empty(each.shape, dtype=dtypes[each.dtype], device="meta") for name, each in tensors.items()}


def converted(tensors: Mapping[str, StoredTensor], plan: ConversionPlan) -> Converted:
    """The outputs of a conversion stand together, where its first input stood."""
    result, runner = Converted({}, {}, failures=plan.failures), _Runner(tensors)
    conversions = {name: conversion for conversion in plan.conversions for name in conversion.inputs}
    for name, tensor in tensors.items():
        if (conversion := conversions.get(name)) is None:
            new = plan.renames.get(name, name)
            result.tensors[new], result.sources[new] = tensor, [name]
        elif name == conversion.inputs[0]:
            problem = next(filter(None, (tensors[each].problem for each in conversion.inputs)), None)
            for new, meta in conversion.outputs.items():
                shape, read = tuple(meta.shape), partial(runner.read, conversion, new)
                result.tensors[new] = (
                    Unreadable(shape, meta.dtype, problem) if problem else StoredTensor(shape, meta.dtype, read)
                )
                if len(conversion.outputs) == 1:
                    result.tensors[new].encoding = joint_encoding([tensors[each] for each in conversion.inputs])
                result.sources[new] = conversion.inputs
                result.rearranged[new] = "converted by transformers"
    return result


class _Runner:
    """Keeps the unread outputs of the latest conversion, so that reading them in turn runs it once."""

    def __init__(self, tensors: Mapping[str, StoredTensor]) -> None:
        self._tensors, self._lock = tensors, threading.Lock()
        self._unread: dict[str, Tensor] = {}

    def read(self, conversion: Conversion, name: str) -> Tensor:
        with self._lock:
            if name not in self._unread:
                self._unread.clear()
                values = [InFile(self._tensors[each]).read().tensor for each in conversion.inputs]
                self._unread.update(conversion.run(values))
            return self._unread.pop(name)
