"""The merge of one tensor, a chunk at a time. In memory and in a stream it is this code, so the bits are the same.

Linear is Wortsman et al. (2022), task arithmetic Ilharco et al. (2023), TIES Yadav et al. (2023) and DARE Yu et al.
(2024). The work is NumPy's, since PyTorch would start a team of threads within each of the writer's.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from workbench.base.errors import WorkbenchError
from workbench.checkpoints.sharded.files import InFile
from workbench.checkpoints.stored import StoredTensor, dtype_name, raw_bytes
from workbench.tensors.casting import can_hold
from workbench.tensors.chunks import Array, empty_tensor
from workbench.tensors.deferred import Deferred, Values

_COLLINEAR = 0.9995  # past this cosine, the arc is taken for its chord
_SEEDING_VALUES = 1024


class Mix(NamedTuple):
    """How one tensor is merged. There is a weight and a density for each source."""

    method: str
    weights: Sequence[float]
    densities: Sequence[float] = ()
    scale: float = 1.0
    seed: int = 0


class SourceTensor(NamedTuple):
    origin: str
    tensor: StoredTensor


class Merged(Deferred):
    """`operands` are the sources, and then the base if the method has one."""

    def __init__(self, name: str, mix: Mix, operands: Sequence[SourceTensor], dtype: torch.dtype) -> None:
        super().__init__(operands[0].tensor.shape, dtype)
        self._name, self._mix, self._operands = name, mix, operands
        is_double = any(each.tensor.dtype in (torch.float64, torch.complex128) for each in operands)
        self._exact = torch.float64 if is_double else torch.float32
        self._size = self.numel * (2 if dtype.is_complex else 1)

    @property
    def held_bytes(self) -> int:
        whole = sum(InFile(each.tensor).held_bytes for each in self._operands)
        return whole + self._size * self._exact.itemsize * (self._mix.method == "ties")

    def read(self) -> Values:
        tensor, filled = empty_tensor(self.shape, self.dtype), 0
        target = raw_bytes(tensor.view(-1))
        for raw in map(raw_bytes, self.chunks()):
            target[filled : filled + len(raw)] = raw
            filled += len(raw)
        return Values(tensor)

    def chunks(self) -> Iterator[Tensor]:
        if not self.numel:
            return
        with np.errstate(all="ignore"):  # what is not finite is looked for in the result
            combine = self._combiner()
        for values in self._read(self._operands):
            with np.errstate(all="ignore"):
                result = combine(values)
            if not np.isfinite(result).all():
                self._settle_infinities(result, values)
            yield self._cast(torch.from_numpy(result))

    def _read(self, operands: Sequence[SourceTensor]) -> Iterator[list[Array]]:
        """The arrays may be a source's own memory."""
        for chunks in zip(*(each.tensor.chunks() for each in operands), strict=True):
            if self.dtype.is_complex:
                chunks = tuple(torch.view_as_real(each.to(self._exact.to_complex()).resolve_conj()) for each in chunks)
            yield [each.to(self._exact).resolve_neg().numpy().reshape(-1) for each in chunks]

    def _cast(self, result: Tensor) -> Tensor:
        if self.dtype.is_complex:
            return torch.view_as_complex(result.view(-1, 2)).to(self.dtype)
        if self.dtype not in (result.dtype, torch.bfloat16) and not can_hold(self.dtype, result):
            raise WorkbenchError(
                f"The merge of {self._name!r} has values that {dtype_name(self.dtype)} cannot hold, so nothing was "
                "merged. Use smaller weights, or a dtype with a wider range."
            )
        return result.to(self.dtype)

    def _settle_infinities(self, result: Array, values: Sequence[Array]) -> None:
        """One that all have stays, as in an attention mask."""
        shared = np.isinf(values[0]) & np.logical_and.reduce([each == values[0] for each in values])
        for operand, each in zip(self._operands, values, strict=True):
            if (~np.isfinite(each) & ~shared).any():
                what = "NaN" if np.isnan(each).any() else "an infinite value"
                raise WorkbenchError(
                    f"{self._name!r} holds {what} in '{operand.origin}', so nothing was merged. Use another "
                    "checkpoint, or leave that layer out of the target."
                )
        if (~np.isfinite(result) & ~shared).any():
            raise WorkbenchError(f"The merge of {self._name!r} overflows, so nothing was merged. Use smaller weights.")
        result[shared] = values[0][shared]

    def _combiner(self) -> Callable[[list[Array]], Array]:
        """From one chunk of each operand to a new array. It is given the chunks in their order."""
        method, weights, densities, scale, seed = self._mix
        if method in ("linear", "slerp"):
            shares = [weight / math.fsum(weights) for weight in weights]
            if method == "slerp" and (arc := self._along_arc(shares[1])):
                return lambda values: values[0] * arc[0] + values[1] * arc[1]
            return lambda values: _weighted_mean(values, shares)
        sparsifiers: list[Callable[[Array], None] | None] = [None] * len(weights)
        for number, density in enumerate(densities):
            if density < 1:
                sparsifiers[number] = self._trim(number, density) if method == "ties" else _Drop(density, seed, number)

        def combine(values: list[Array]) -> Array:
            *sources, base = values
            vectors = [source - base for source in sources]
            for vector, sparsify, weight in zip(vectors, sparsifiers, weights, strict=True):
                if sparsify is not None:
                    sparsify(vector)
                vector *= weight
            total = _disjoint_mean(vectors, weights) if method.endswith("ties") else sum(vectors[1:], vectors[0])
            total *= scale
            total += base
            return total

        return combine

    def _along_arc(self, t: float) -> tuple[float, float] | None:
        """SLERP's coefficients, or None where it is the straight line."""
        if t in (0, 1):
            return None
        ab = aa = bb = 0.0
        for a, b in self._read(self._operands):
            ab, aa, bb = ab + float((a * b).sum()), aa + float((a * a).sum()), bb + float((b * b).sum())
        if not 0 < aa * bb < math.inf or not abs(cosine := ab / math.sqrt(aa * bb)) <= _COLLINEAR:
            return None
        angle = math.acos(cosine)
        return math.sin((1 - t) * angle) / math.sin(angle), math.sin(t * angle) / math.sin(angle)

    def _trim(self, number: int, density: float) -> "_Trim":
        magnitudes, filled = empty_tensor([self._size], self._exact).numpy(), 0
        for source, base in self._read([self._operands[number], self._operands[-1]]):
            part = magnitudes[filled : filled + len(source)]
            np.abs(np.subtract(source, base, out=part), out=part)
            filled += len(source)
        first = self._size - max(1, int(density * self._size))
        keys = magnitudes.view(f"i{magnitudes.itemsize}")  # they sort as the floats do, and faster
        keys.partition(first)
        return _Trim(magnitudes[first], int(np.count_nonzero(keys[first:] == keys[first])))


def _weighted_mean(values: Sequence[Array], shares: Sequence[float]) -> Array:
    """As steps away from the heaviest, so that a weight of one, or equal sources, give those very values."""
    heaviest = max(range(len(shares)), key=shares.__getitem__)
    total = values[heaviest].copy()
    for number, (source, share) in enumerate(zip(values, shares, strict=True)):
        if number != heaviest:
            step = source - values[heaviest]
            step *= share
            total += step
    return total


def _disjoint_mean(vectors: Sequence[Array], weights: Sequence[float]) -> Array:
    """Elects the sign with more mass, and averages the entries that have it. The vectors are weighted already."""
    sign = np.copysign(1, sum(vectors, 0.0))  # from zero, so that a draw elects plus
    total, mass = np.zeros_like(sign), np.zeros_like(sign)
    for vector, weight in zip(vectors, weights, strict=True):
        vector *= sign
        mass += (vector > 0) * sign.dtype.type(weight)
        total += np.maximum(vector, 0, out=vector)
    total /= np.maximum(mass, np.finfo(mass.dtype).tiny, out=mass)
    total *= sign
    return total


class _Trim:
    """Keeps the magnitudes above the threshold, and the first `tied` of those at it."""

    def __init__(self, threshold: np.floating, tied: int) -> None:
        self._threshold, self._tied = threshold, tied

    def __call__(self, vector: Array) -> None:
        magnitudes = np.abs(vector)
        kept = magnitudes > self._threshold
        if self._tied and self._threshold > 0:
            taken = np.flatnonzero(magnitudes == self._threshold)[: self._tied]
            kept[taken] = True
            self._tied -= len(taken)
        vector *= kept  # a product, so that NaN is not dropped unseen


class _Drop:
    """DARE. The draw is seeded by the vector's first values, as a tensor's name differs between file and model."""

    def __init__(self, density: float, seed: int, number: int) -> None:
        self._density, self._seeds = density, [seed, number]
        self._bits: np.random.PCG64 | None = None

    def __call__(self, vector: Array) -> None:
        if self._bits is None:
            digest = xxhash.xxh3_64_intdigest(vector[:_SEEDING_VALUES].astype("<f4").tobytes())
            self._bits = np.random.PCG64([*self._seeds, digest])
        draws = self._bits.random_raw((len(vector) + 1) // 2).view(np.uint32)[: len(vector)]
        vector *= draws < int(self._density * 2**32)
        vector /= self._density
