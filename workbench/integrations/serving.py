"""What vLLM asks of a compressed-tensors folder, beyond what transformers does."""

from collections.abc import Mapping

from torch import nn

from workbench.base.errors import quoted
from workbench.model.state.grid import Scheme

VLLM_BITS = (4, 8)
_FUSED = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}


def fused_in_vllm(name: str) -> str:
    """The same for the weights that vLLM joins into one matrix, and that so need one scheme."""
    return ".".join(_FUSED.get(part, part) for part in name.split("."))


def vllm_obstacle(model: nn.Module, schemes: Mapping[str, Scheme]) -> str:
    """Empty if none is known. A GPU's kernels may ask for more, such as certain group sizes."""
    if odd := [name for name, scheme in schemes.items() if scheme.bits not in VLLM_BITS]:
        return f"it takes 4 or 8 bits, unlike {quoted(odd, 3)}"
    for name in (names := dict(model.named_parameters())):
        if (first := fused_in_vllm(name)) in names and schemes.get(name) != schemes.get(first):
            return f"it joins {first!r} and {name!r}, so they need one scheme"
    return ""
