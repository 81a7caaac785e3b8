"""Where a pretrained model's large tensors lie in its files, so that their first checksums can wait."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping
from contextlib import suppress

import torch
from torch import Tensor

from workbench.base.errors import WorkbenchError
from workbench.checkpoints.reader import read_checkpoint, weights_of
from workbench.checkpoints.stored import FileTensor
from workbench.integrations.origins import pretrained_origins
from workbench.model.structure.tree import Tree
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
