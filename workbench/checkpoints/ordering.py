"""The order of a checkpoint's tensors, which some formats lose."""

import re
from collections import defaultdict

from workbench.checkpoints.layer_matching import natural
from workbench.checkpoints.reader import CheckpointReader

_LEAVES = ("weight", "gamma", "bias", "beta", "running_mean", "running_var", "num_batches_tracked")
_FIRST_INDEX = re.compile(r"(.*?)(?<![^.])(\d{1,9})\.", re.S)


def keeps_order(checkpoint: CheckpointReader) -> bool:
    """False when saving sorted or shuffled the names, as safetensors does, so that their order is not the model's."""
    if checkpoint.format == "model":
        return True
    by_dtype, blocks = defaultdict(list), defaultdict[str, dict[int, None]](dict)
    for name, tensor in checkpoint._stored.items():
        by_dtype[tensor.dtype].append(name)
        if numbered := _FIRST_INDEX.match(name):
            blocks[numbered[1]][int(numbered[2])] = None
    if any(list(indices) != sorted(indices) for indices in blocks.values()):
        return False
    return not checkpoint.files or any(names != sorted(names) for names in by_dtype.values())


def depth_guess(name: str) -> list[tuple[int, list[tuple[int, str]]]]:
    """A sort key for names whose order was lost: stems and embeddings, then numbered blocks, then the rest."""
    parts = name.split(".")
    key = []
    for index, part in enumerate(parts):
        word, order = part.lower(), natural(part)
        is_last_norm = word.endswith("norm") and not word.startswith(("input", "pre"))
        if part in _LEAVES:
            rank, order = 1, [(_LEAVES.index(part), "")]
        elif any(each in word for each in ("embed", "stem", "token", "wte", "wpe")):
            rank = 0
        elif any(each in word for each in ("head", "classifier", "pooler", "final", "cls")) or part in ("fc", "ln_f"):
            rank = 4
        elif any(later.isdecimal() for later in parts[index + 1 :]):
            rank = 3 if part == "decoder" else 2
        elif numbered := re.fullmatch(r"(conv|bn)(\d{1,9})", part):
            rank, order = 1, [(int(numbered[2]), ""), (numbered[1] == "bn", "")]
        elif is_last_norm or {"after", "post"} & set(word.split("_")):
            rank = 3
        else:
            rank = 1 if index == len(parts) - 2 else 2
        key.append((rank, order))
    return key


def in_depth_order(checkpoint: CheckpointReader) -> list[str]:
    return list(checkpoint) if keeps_order(checkpoint) else sorted(checkpoint, key=depth_guess)
