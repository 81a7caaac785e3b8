"""Pickled tensor subclasses, whose values only their own code can compute."""

from typing import Any

from workbench.checkpoints import dequantizing
from workbench.checkpoints.datafile import reading
from workbench.checkpoints.placeholder import Placeholder
from workbench.checkpoints.stored import Encoding, StoredTensor, Unreadable, checked_shape

# These hold one byte for each value, and a scale for each block.
_TORCHAO_AFFINE = ("Int8Tensor", "Float8Tensor", "IntxUnpackedToInt8Tensor")


def with_state(built: Any, state: Any) -> Any:
    """A tensor that was pickled with attributes, given what its data alone was rebuilt as."""
    fields = state if isinstance(state, dict) else {}
    if type(built) is Placeholder and built.type_name == "torch._utils._rebuild_wrapper_subclass":
        return _wrapper(fields, *built._arguments or ())
    if isinstance(built, StoredTensor) and any(fields.get(key) is not None for key in ("quant_state", "SCB")):
        problem = "it is a pickled parameter of bitsandbytes. Save the model's state_dict() instead"
        return Unreadable(built.shape, built.dtype, problem)
    return built


def _wrapper(fields: dict[str, Any], kind: Placeholder, dtype: Any, sizes: Any, *_: Any) -> StoredTensor:
    shape, name = checked_shape(sizes), kind.type_name
    parts = [fields[key] for key in ("qdata", "scale", "zero_point") if isinstance(fields.get(key), StoredTensor)]
    is_affine = name.startswith("torchao.") and name.rpartition(".")[2] in _TORCHAO_AFFINE
    if is_affine and len(parts) > 1 and parts[0].shape == shape and fields.get("act_pre_scale") is None:

        def read() -> Any:
            with reading(name):
                return dequantizing.affine(fields["block_size"], *(part.read() for part in parts)).to(dtype)

        stored = StoredTensor(shape, dtype, read)
        stored.encoding = Encoding(f"torchao {name.rpartition('.')[2]}", sum(part.nbytes for part in parts))
        return stored
    advice = "Gather it with full_tensor()" if name.endswith(".DTensor") else "Make it a plain tensor"
    return Unreadable(shape, dtype, f"it is a {name}, which only that class's code can read. {advice} before saving")
