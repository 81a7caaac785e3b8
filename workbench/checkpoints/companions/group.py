"""A weight that is stored as several tensors, none of which means anything alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench.checkpoints.datafile import reading
from workbench.checkpoints.stored import Encoding, Shape, StoredTensor, Tensors, dtype_name, refusal


class Origin(NamedTuple):
    """Where to look for the settings that a state dict does not record."""

    config: Callable[[str], dict[str, Any]]  # a JSON file beside the weights, by name; empty if there is none
    model: nn.Module | None = None


class Group(StoredTensor):
    """Reads as the weight `name` of a plain layer. The first of `parts` is the one that holds most of it.

    `decode` is given the parts' values. In its place, text says why the weight cannot be worked out.
    """

    __slots__ = ("is_quantized", "kind", "name", "optional", "parts", "problem", "settings", "spellings")

    def __init__(
        self,
        kind: str,
        name: str,
        parts: Tensors,
        decode: Callable[..., Tensor] | str,
        *,
        shape: Shape | None = None,
        is_quantized: bool = False,
    ) -> None:
        self.kind, self.name, self.parts, self.is_quantized = kind, name, dict(parts), is_quantized
        self.optional: list[str] = []  # parts that can all be left out, which leaves the first as it is
        self.spellings: list[dict[str, str]] = []  # the parts' names in other versions of the same layer
        self.settings: object = None  # whatever else the values depend on
        main = parts[self.main]
        problems = (part.problem for part in parts.values() if part.problem)
        self.problem = decode if isinstance(decode, str) else next(problems, None)
        dtype = torch.float32 if is_quantized else main.dtype

        def read() -> Tensor:
            if self.problem or isinstance(decode, str):
                raise refusal(name, self.problem)
            with reading(name):
                return decode(*(part.values() for part in parts.values())).to(dtype)

        super().__init__(main.shape if shape is None else shape, dtype, read)
        self.storage, self.view = main.storage, (kind, *(part.view for part in parts.values()))
        if is_quantized:
            self.encoding = Encoding(kind, sum(part.stored_bytes for part in parts.values()))

    @property
    def main(self) -> str:
        return next(iter(self.parts))


def form_of(tensor: StoredTensor) -> str:
    """Its dtype; or, for a quantized weight, how it is stored."""
    return tensor.encoding.kind if tensor.encoding else dtype_name(tensor.dtype)


def present(tensors: Tensors, *names: str) -> dict[str, StoredTensor]:
    return {name: tensors[name] for name in names if name in tensors}


def split_name(name: str) -> tuple[str, str]:
    """The layer's path with its dot, and the tensor's own name."""
    layer, dot, leaf = name.rpartition(".")
    return layer + dot, leaf
