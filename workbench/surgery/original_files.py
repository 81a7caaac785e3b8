"""Which of a pretrained model's tensors its files hold, and where, so that their first checksums can wait."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping
from contextlib import suppress

import torch
import xxhash
from torch import Tensor

from workbench.base.errors import WorkbenchError
from workbench.checkpoints.key_conversions import in_module_layout
from workbench.checkpoints.reader import read_checkpoint, weights_of
from workbench.checkpoints.stored import FileTensor
from workbench.integrations.origins import pretrained_origins
from workbench.model.structure.tree import Tree, is_within
from workbench.tensors.checksum import checksums

LEAST = 1 << 20  # values. A smaller tensor is read as quickly as it is looked up.
_START = 64  # values by which a tensor is recognized


class Original:
    """If the model's tensor differed from this one after all, it counts as changed, and so it is saved."""

    def __init__(self, stored: FileTensor, dtype: torch.dtype) -> None:
        self._stored, self._dtype = stored, dtype

    @functools.cached_property
    def checksum(self) -> Hashable:
        """None if the file has changed or gone."""
        with suppress(WorkbenchError):
            return checksums([self._stored.read().to(self._dtype)])[0]
        return None


def originals(tree: Tree, tensors: Mapping[int, Tensor]) -> dict[int, Original]:
    """For each large tensor on the CPU that starts as exactly one in the files does."""
    large = {
        key: each for key, each in tensors.items() if each.is_cpu and each.is_contiguous() and each.numel() >= LEAST
    }
    kinds = {(tuple(each.shape), each.dtype) for each in large.values() if each.is_floating_point()}
    found: dict[Hashable, list[Original]] = defaultdict(list)
    for path in {path.resolve() for _, path in pretrained_origins(tree)} if kinds else ():
        with suppress(WorkbenchError):
            for stored in weights_of(read_checkpoint(path)).values():
                if isinstance(stored, FileTensor) and stored.strides is None and stored.dtype.itemsize > 1:
                    for dtype in (dtype for shape, dtype in kinds if shape == stored.shape):
                        start = stored.gather([range(_START)]).to(dtype)
                        found[stored.shape, *checksums([start])].append(Original(stored, dtype))
    matches = {
        key: found[tuple(each.shape), *checksums([each.detach().view(-1)[:_START]])]
        for key, each in large.items()
        if found
    }
    return {key: each[0] for key, each in matches.items() if len(each) == 1}


def not_pretrained(left_out: Mapping[str, Tensor], tree: Tree) -> list[str]:
    """Those that another `from_pretrained` would not give: it drew them at random, or they have been trained since.

    They are sought in its files by their values, since edits and wrappers change names.
    """
    origins = list(pretrained_origins(tree))
    sought = {
        name: (tuple(tensor.shape), tensor.dtype, digest_of(tensor))
        for name, tensor in left_out.items()
        if tensor.is_floating_point() and tensor.itemsize > 1  # a model may be quantized as it is loaded
        if any(is_within(name, layer.path) for layer, _ in origins)
    }
    lacking = set(sought.values())
    for path, layer in {path: layer for layer, path in reversed(origins)}.items():
        with suppress(WorkbenchError):  # nothing can be rebuilt from a file that cannot be read
            for stored in in_module_layout(Tree(layer.module), weights_of(read_checkpoint(path))).tensors.values():
                shape = stored.shape or (1,)
                for dtype in {dtype for wanted, dtype, _ in lacking if wanted == shape and not stored.problem}:
                    lacking.discard((shape, dtype, digest_of(stored.values().to(dtype))))
    return [name for name, mark in sought.items() if mark in lacking]


def digest_of(tensor: Tensor) -> str:
    """Of the values alone, whatever the device and the memory format."""
    return xxhash.xxh3_64_hexdigest(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
