"""The order of a checkpoint's tensors, which some formats lose."""

from collections import defaultdict

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.layer_matching import natural


def keeps_order(checkpoint: Checkpoint) -> bool:
    """False when the names were sorted on saving, as safetensors does, so that their order is not the model's."""
    by_dtype = defaultdict(list)
    for name, tensor in checkpoint._stored.items():
        by_dtype[tensor.dtype].append(name)
    return not checkpoint.files or any(names != sorted(names) for names in by_dtype.values())


def depth_guess(name: str) -> list[tuple[int, list[tuple[int, str]]]]:
    """A sort key for names whose order was lost: stems and embeddings, then numbered blocks, then the rest."""
    parts = name.split(".")
    key = []
    for index, part in enumerate(parts):
        numbered_below = any(later.isdecimal() for later in parts[index + 1 :])
        if any(word in part for word in ("embed", "stem", "token", "wte", "wpe")):
            rank = 0
        elif any(word in part for word in ("head", "classifier", "pooler", "final", "cls")) or part in ("fc", "ln_f"):
            rank = 4
        elif numbered_below:
            rank = 3 if part == "decoder" else 2
        else:
            rank = 3 if part in ("norm", "layernorm") else 1 if index == len(parts) - 2 else 2
        key.append((rank, natural(part)))
    return key


def in_depth_order(checkpoint: Checkpoint) -> list[str]:
    return list(checkpoint) if keeps_order(checkpoint) else sorted(checkpoint, key=depth_guess)
