"""A weight's LoRA factors, and peft's layout of those of a stack of experts."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from workbench.base.errors import WorkbenchError
from workbench.checkpoints.stored import Shape, StoredTensor
from workbench.model.structure import kinds
from workbench.tensors.casting import widened


class Update(NamedTuple):
    """`scale * B @ A`, with the factors in peft's shapes. An embedding or a `Conv1D` gains its transpose.

    A stack of experts has factors for each on axis 0, and their product is in the layout of the weight.
    """

    a: StoredTensor
    b: StoredTensor
    scale: float
    is_embedding: bool = False
    is_stack: bool = False

    @property
    def rank(self) -> int:
        return self.a.shape[self.is_stack]

    @property
    def shape(self) -> Shape:
        return (*self.b.shape[: 1 + self.is_stack], *self.a.shape[1 + self.is_stack :])

    def transposed(self) -> "Update":
        a, b = (_view(x, (*x.shape[:-2], x.shape[-1], x.shape[-2]), lambda values: values.mT) for x in self[:2])
        return self._replace(a=b, b=a)

    def unstacked(self, experts: int) -> "Update":
        """peft joins the experts' factors: those of A one after another, and those of B interleaved."""
        rank, inputs, outputs = self.rank // experts, self.a.shape[1], self.b.shape[0]
        a = _view(self.a, (experts, rank, inputs), lambda values: values.reshape(experts, rank, inputs))
        b = _view(self.b, (experts, outputs, rank), lambda values: values.reshape(-1, rank, experts).permute(2, 0, 1))
        return Update(a, b, self.scale, is_stack=True)

    def stacked(self) -> tuple[StoredTensor, StoredTensor]:
        experts, outputs, inputs = self.shape
        a = _view(self.a, (experts * self.rank, inputs), lambda values: values.flatten(0, 1))
        return a, _view(self.b, (outputs, experts * self.rank), lambda values: values.permute(1, 2, 0).flatten(1))

    def finite_factors(self, name: str, origin: str) -> tuple[Tensor, Tensor]:
        a, b = widened(self.a.values()), widened(self.b.values())  # float8 has no isfinite
        if not (a.isfinite().all() and b.isfinite().all()):
            raise WorkbenchError(f"The adapter '{origin}' has NaN or infinite values in the factors of {name!r}.")
        return a, b


def _view(tensor: StoredTensor, shape: Shape, rearrange: Callable[[Tensor], Tensor]) -> StoredTensor:
    return StoredTensor(shape, tensor.dtype, lambda: rearrange(tensor.values()))


def takes_transposed(module: nn.Module) -> bool:
    return kinds.is_embedding(module) or kinds.is_transposed_linear(module)


def stacks_transposed(module: nn.Module) -> bool:
    """Whether peft transposes the update of this module's stacks. Its early versions did so for all."""
    return bool(getattr(module, "is_transposed", False))
