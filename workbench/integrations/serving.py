"""What vLLM asks of a compressed-tensors folder, beyond what transformers does."""

VLLM_BITS = (4, 8)
_FUSED = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}


def fused_in_vllm(name: str) -> str:
    """The same for the weights that vLLM joins into one matrix, and that so need one scheme."""
    return ".".join(_FUSED.get(part, part) for part in name.split("."))
