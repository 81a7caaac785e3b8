"""`weight_orig` and `weight_mask`, as torch.nn.utils.prune saves them, taken as one masked `weight`."""

from collections.abc import Container, Mapping

from workbench.checkpoints.stored import StoredTensor


class MaskedTensor(StoredTensor):
    __slots__ = ("mask",)

    def __init__(self, dense: StoredTensor, mask: StoredTensor) -> None:
        super().__init__(dense.shape, dense.dtype, lambda: (dense.values() * mask.values()).to(dense.dtype))
        self.mask = mask


def fold_masks(tensors: Mapping[str, StoredTensor], keep: Container[str] = ()) -> dict[str, StoredTensor]:
    """Pairs become one tensor, except those whose `_orig` name is in `keep`."""
    folded: dict[str, StoredTensor] = {}
    used = set()
    for name, tensor in tensors.items():
        base = name.removesuffix("_orig")
        mask = tensors.get(f"{base}_mask") if base != name and base not in tensors and name not in keep else None
        if mask is not None and mask.shape == tensor.shape:
            folded[base] = MaskedTensor(tensor, mask)
            used.add(f"{base}_mask")
        else:
            folded[name] = tensor
    return {name: tensor for name, tensor in folded.items() if name not in used}
