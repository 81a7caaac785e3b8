"""Pair whatever is foreign among some tensors."""

from collections.abc import Mapping

from workbench.checkpoints.companions.group import Group
from workbench.checkpoints.foreign.counterparts import Counterparts, NativeTensor, NativeTensors, transposed
from workbench.checkpoints.foreign.from_gguf import pair_gguf
from workbench.checkpoints.foreign.from_onnx import holds_inputs_first, pair_onnx, partners_of
from workbench.checkpoints.stored import StoredTensor

# These libraries put a linear layer of their own in the place of GPT-2's Conv1D, which holds the transpose.
_ALWAYS_LINEAR = ("GPTQ", "AWQ", "bitsandbytes")


def pair_foreign(tensors: Mapping[str, StoredTensor], other: Counterparts) -> NativeTensors:
    result = NativeTensors({}, {})
    for found, failures in (pair(tensors, other) for pair in (pair_gguf, pair_onnx, _pair_linear)):
        result.found.update(found)
        result.failures.update(failures)
    return result


def _pair_linear(tensors: Mapping[str, StoredTensor], other: Counterparts) -> NativeTensors:
    keys = [key for key, each in tensors.items() if isinstance(each, Group) and each.kind.startswith(_ALWAYS_LINEAR)]
    partners, found = partners_of(tensors, other) if keys else {}, {}
    for key in (key for key in keys if key in partners and len(tensors[key].shape) == 2):
        stored, turned, partner = tensors[key], transposed(tensors[key]), partners[key]
        if other.tree is not None:
            is_turned = holds_inputs_first(other.owner(partner))
        else:
            is_turned = other.borne_out(partner, (stored, turned)) is turned
        if is_turned:
            found[key] = NativeTensor([key], turned, "transposed from the linear layer that it was quantized as")
    return NativeTensors(found, {})
