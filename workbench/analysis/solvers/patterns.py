"""Structured patterns of zeros: N kept of every M, and blocks."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.base.errors import WorkbenchError
from workbench.model.structure.weights import Axes
from workbench.tensors.devices import float64_host


@dataclass(frozen=True)
class Pattern:
    """A tile of outputs × inputs. N:M is a 1×M tile of which `kept` stay; a block has no `kept` and goes whole."""

    outputs: int
    inputs: int
    kept: int | None = None

    def __str__(self) -> str:
        return f"{self.outputs}x{self.inputs}" if self.kept is None else f"{self.kept}:{self.inputs}"

    @staticmethod
    def parse(pattern: object) -> "Pattern | None":
        if pattern is None or pattern == "unstructured":
            return None
        text = "x".join(map(str, pattern)) if isinstance(pattern, tuple | list) else pattern
        match = re.fullmatch(r"\s*(\d{1,6})\s*([:xX×])\s*(\d{1,6})\s*", text) if isinstance(text, str) else None
        if match:
            first, second = int(match[1]), int(match[3])
            if match[2] == ":" and 0 < first < second:
                return Pattern(1, second, kept=first)
            if match[2] != ":" and first and second:
                return Pattern(first, second)
        raise WorkbenchError(
            f"pattern is {pattern!r}. Use 'N:M' to keep N of every M inputs, with N below M, such as '2:4'; "
            "or a block of outputs by inputs, such as '4x4'."
        )

    def fits(self, shape: Sequence[int], axes: Axes) -> bool:
        return len(shape) >= 2 and not shape[axes.inputs] % self.inputs and not shape[axes.outputs] % self.outputs

    def tiles(self, weight: Tensor, axes: Axes) -> Tensor:
        """A view, of shape (rows, columns, *kernel, outputs, inputs). Each kernel position or expert is tiled apart."""
        matrix = weight.movedim((axes.outputs, axes.inputs), (0, 1))
        return matrix.unfold(0, self.outputs, self.outputs).unfold(1, self.inputs, self.inputs)

    def lowest_of_each(self, scores: Tensor, axes: Axes) -> Tensor:
        """Marks all but the `kept` best scores of each tile."""
        assert self.kept is not None
        marked = torch.zeros_like(scores, dtype=torch.bool, memory_format=torch.contiguous_format)
        lowest = self.tiles(scores, axes).argsort(dim=-1, stable=True)[..., : self.inputs - self.kept]
        self.tiles(marked, axes).scatter_(-1, lowest, True)
        return marked

    def lowest_blocks(
        self, scores: Iterable[Tensor], zeros: Iterable[Tensor], all_axes: Sequence[Axes], wanted: int
    ) -> list[Tensor]:
        """Marks the blocks of lowest mean score that bring the total of zeros nearest to `wanted`.

        `zeros` is gone through three times.
        """
        size = self.outputs * self.inputs
        means = [_sums(self.tiles(s, axes), torch.float64).div_(size) for s, axes in zip(scores, all_axes, strict=True)]
        gains = [_sums(self.tiles(~z, axes), torch.int32) for z, axes in zip(zeros, all_axes, strict=True)]
        order = torch.cat([mean.flatten().cpu() for mean in means]).argsort(stable=True)
        gained = torch.cat(
            [torch.zeros(1, dtype=torch.long, device="cpu"), torch.cat([g.flatten().cpu() for g in gains])[order]]
        )
        miss = (gained.cumsum(0) + sum(int(z.count_nonzero()) for z in zeros) - wanted).abs()
        count = int((miss == miss.min()).nonzero()[-1])  # the last, so that blocks which are all zero get a mask
        chosen = torch.zeros(len(order), dtype=torch.bool, device="cpu")
        chosen[order[: min(count, -(-wanted // size))]] = True
        marked = []
        for part, mean, zero, axes in zip(
            chosen.split([m.numel() for m in means]), means, zeros, all_axes, strict=True
        ):
            marked.append(torch.zeros_like(zero, memory_format=torch.contiguous_format))
            self.tiles(marked[-1], axes).copy_(part.view(*mean.shape, 1, 1))
        return marked


def _sums(tiles: Tensor, dtype: torch.dtype) -> Tensor:
    """A band of rows at a time, because PyTorch casts the whole of its input before it sums."""
    bands = tiles.split(max(1, (1 << 22) // tiles[0].numel()))
    return torch.cat([float64_host(band).sum((-2, -1), dtype=dtype) for band in bands])
