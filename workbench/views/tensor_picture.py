"""A tensor as a matrix that is drawn a window at a time. Every value in the window is read, so no outlier is missed."""

import functools
import math
import zipfile
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workbench.checkpoints.stored import FileTensor, StoredTensor, raw_bytes

ORDINARY, ZERO, OUTLIER, INFINITE, NAN = range(5)  # what a cell holds; the last that applies
OUTLYING = 8  # standard deviations, as estimated from the median: no Gaussian tensor that fits in memory gets there
_TILE = 1 << 18  # values that are read at a time
_THINNEST = 256  # columns for each row
_MOST_CELLS = 1024  # along each side
_LARGEST, _BROKEN = 20, 10  # spots that are listed: the largest values, and of NaN and Inf each
_SAMPLED = 256  # values of each tile, for the median
Floats = NDArray[np.floating[Any]]


class Window(NamedTuple):
    top: int
    bottom: int
    left: int
    right: int


class Cells(NamedTuple):
    """A window in cells of `step` rows and columns."""

    window: Window
    step: tuple[int, int]
    extremes: Floats  # the finite value of the largest magnitude
    zeros: Floats  # their share
    kinds: NDArray[np.uint8]

    def part(self, row: int, column: int) -> Window:
        top, left = self.window.top + row * self.step[0], self.window.left + column * self.step[1]
        return Window(
            top, min(top + self.step[0], self.window.bottom), left, min(left + self.step[1], self.window.right)
        )


class Spot(NamedTuple):
    row: int
    column: int
    kind: int


class _Survey:
    """What the first pass over the whole tensor learns besides its cells. Norms leave out NaN and Inf."""

    def __init__(self, rows: int, columns: int) -> None:
        self.squares = np.zeros(rows), np.zeros(columns if rows > 1 else 0)
        self.samples: list[Floats] = []
        self.limit = self.outlying = 0.0  # of the color scale, and of ordinary values
        self.spots: list[Spot] = []

    def add(self, tile: Floats, top: int, left: int, peak: float) -> None:
        wide = tile if 1e-15 < peak < 1e15 else tile.astype(np.float64)  # or the squares would overflow or vanish
        self.squares[0][top : top + len(tile)] += np.einsum("ij,ij->i", wide, wide)
        if len(self.squares[1]):
            self.squares[1][left : left + tile.shape[1]] += np.einsum("ij,ij->j", wide, wide)
        self.samples.append(tile.flat[:: tile.size // _SAMPLED | 1])


class TensorPicture:
    """The first `split` axes run down the matrix: one, unless that makes a thin strip, as a stack of experts would."""

    def __init__(self, tensor: StoredTensor) -> None:
        self.tensor, shape = tensor, tensor.shape
        is_thin = math.prod(shape[1:]) > _THINNEST * math.prod(shape[:1])
        splits = range(1, len(shape) if is_thin else 2) if len(shape) > 1 else [0]
        self.split = min(splits, key=lambda at: max(math.prod(shape[:at]), math.prod(shape[at:])))
        self.rows, self.columns = math.prod(shape[: self.split]), math.prod(shape[self.split :])
        self._survey: _Survey | None = None
        self._overview: tuple[tuple[int, int], Cells] | None = None

    @functools.cached_property
    def _matrix(self) -> Tensor:
        return self.tensor.values().reshape(self.rows, self.columns)

    def _read(self, window: Window) -> Tensor:
        tensor, (top, bottom, left, right) = self.tensor, window
        if isinstance(tensor, FileTensor) and tensor.strides is None:
            member = tensor.blob.member
            if member is None or member.compress_type == zipfile.ZIP_STORED:
                starts = range(top * self.columns + left, bottom * self.columns, self.columns)
                whole = [range(starts.start, starts.stop)] if right - left == self.columns else None
                return tensor.gather(whole or (range(at, at + right - left) for at in starts)).view(bottom - top, -1)
        part = self._matrix[top:bottom, left:right].cpu()
        return part if part.stride(1) == 1 else part.contiguous()

    def _numbers(self, window: Window) -> Floats:
        values = self._read(window)
        values = values.abs() if values.is_complex() else values
        is_wide = values.itemsize > 4 or (values.itemsize == 4 and not values.is_floating_point())
        try:
            return values.to(torch.float64 if is_wide else torch.float32).resolve_neg().numpy()
        except RuntimeError:  # packed types, such as pairs of 4-bit floats, are shown as their bytes
            return raw_bytes(values.reshape(-1)).reshape(len(values), -1).astype(np.float32)

    def clipped(self, window: Window) -> Window:
        top, left = min(max(window.top, 0), self.rows - 1), min(max(window.left, 0), self.columns - 1)
        bottom, right = min(window.bottom, self.rows), min(window.right, self.columns)
        return Window(top, max(bottom, top + 1), left, max(right, left + 1))

    def cells(self, window: Window, height: int, width: int) -> Cells:
        """At most about this many cells. Their edges are at multiples of their size, so that panning keeps them."""
        height, width = (min(max(each, 1), _MOST_CELLS) for each in (height, width))
        window, whole = self.clipped(window), Window(0, self.rows, 0, self.columns)
        if self._overview is None or (window == whole and self._overview[0] != (height, width)):
            survey = None if self._survey else _Survey(self.rows, self.columns)
            cells = self._pass(whole, height, width, survey)
            if survey is not None:
                self._survey = self._concluded(survey, cells)
            self._overview = (height, width), cells
        cells = self._overview[1] if window == whole else self._pass(window, height, width, None)
        cells.kinds[(cells.kinds == ORDINARY) & (np.abs(cells.extremes) > self.survey.outlying)] = OUTLIER
        return cells

    @property
    def is_surveyed(self) -> bool:
        return self._survey is not None

    @property
    def survey(self) -> _Survey:
        if self._survey is None:
            self.cells(Window(0, self.rows, 0, self.columns), 128, 256)
        assert self._survey is not None
        return self._survey

    def _pass(self, window: Window, height: int, width: int, survey: _Survey | None) -> Cells:
        down, across = -(-(window.bottom - window.top) // height), -(-(window.right - window.left) // width)
        top, left = window.top // down * down, window.left // across * across
        bottom = min(-(-window.bottom // down) * down, self.rows)
        right = min(-(-window.right // across) * across, self.columns)
        shape = -(-(bottom - top) // down), -(-(right - left) // across)
        high, low, zeros, kinds = np.zeros(shape), np.zeros(shape), np.zeros(shape), np.zeros(shape, np.uint8)
        span = max(_TILE // across, 1) * across
        for start in range(left, right, span):
            stop = min(start + span, right)
            edges, depth = np.arange(0, stop - start, across), max(_TILE // (stop - start), 1)
            for row, first in enumerate(range(top, bottom, down)):
                at = row, slice((start - left) // across, -(-(stop - left) // across))
                for line in range(first, min(first + down, bottom), depth):
                    tile = self._numbers(Window(line, min(line + depth, first + down, bottom), start, stop))
                    if (is_zero := tile == 0).any():
                        counts = is_zero.view(np.uint8).sum(0, dtype=np.min_scalar_type(len(tile)))
                        zeros[at] += np.add.reduceat(counts, edges, dtype=np.int64)
                    most, least = np.maximum.reduceat(tile.max(0), edges), np.minimum.reduceat(tile.min(0), edges)
                    if not (is_finite := np.isfinite(most) & np.isfinite(least)).all():
                        kinds[at] = np.maximum(kinds[at], np.where(np.isnan(most), NAN, INFINITE * ~is_finite))
                        tile = np.where(np.isfinite(tile), tile, 0)
                        most, least = np.maximum.reduceat(tile.max(0), edges), np.minimum.reduceat(tile.min(0), edges)
                    high[at], low[at] = np.maximum(high[at], most), np.minimum(low[at], least)
                    if survey is not None:
                        survey.add(tile, line, start, max(most.max(), -least.min()))
        sizes = np.outer(*(np.diff([*range(*each), each[1]]) for each in ((top, bottom, down), (left, right, across))))
        kinds[zeros == sizes] = ZERO
        extremes = np.where(high >= -low, high, low)
        return Cells(Window(top, bottom, left, right), (down, across), extremes, zeros / sizes, kinds)

    def _concluded(self, survey: _Survey, cells: Cells) -> _Survey:
        sizes, sample = np.abs(cells.extremes), np.abs(np.concatenate(survey.samples))
        survey.samples = []
        typical = sample[sample > 0] if sample.any() else sizes[sizes > 0]
        survey.outlying = OUTLYING * 1.4826 * float(np.median(typical)) if len(typical) else math.inf
        ordinary = sizes[(sizes > 0) & (sizes <= survey.outlying)]
        survey.limit = float(ordinary.max()) if len(ordinary) else survey.outlying if len(typical) else 1.0
        for kind, test in ((NAN, np.isnan), (INFINITE, np.isinf)):
            found: list[Spot] = []
            for cell in np.argwhere(cells.kinds >= kind)[:_BROKEN].tolist():
                part = cells.part(*cell)
                places = np.argwhere(test(self._numbers(part)))[:_BROKEN].tolist()
                found += [Spot(part.top + row, part.left + column, kind) for row, column in places]
            survey.spots += found[:_BROKEN]
        largest = []  # the largest values can only be in the cells whose own largest are
        for cell, _ in _largest(sizes):
            part = cells.part(*cell)
            for (row, column), size in _largest(np.nan_to_num(np.abs(self._numbers(part)), posinf=0)):
                kind = OUTLIER if size > survey.outlying else ORDINARY
                largest.append((-size, Spot(part.top + row, part.left + column, kind)))
        spots = [spot for _, spot in sorted(largest)[:_LARGEST]]
        survey.spots += [spot for spot in spots if spot.kind == OUTLIER] or spots[:1]
        return survey

    def norms(self, cells: Cells, axis: int) -> Floats:
        """Of whole rows (axis 0) or columns: the largest under each cell, as a share of the largest of all."""
        squares, (start, stop) = self.survey.squares[axis], cells.window[2 * axis : 2 * axis + 2]
        if not len(squares):
            return np.zeros(0)
        under = np.maximum.reduceat(squares[start:stop], np.arange(0, stop - start, cells.step[axis]))
        shares: Floats = np.sqrt(np.nan_to_num(under / (squares.max() or 1), nan=1))
        return shares

    def describe(self, window: Window) -> tuple[str, str]:
        """The index and exact value of the window's most striking entry, and what else there is to say of it."""
        window = self.clipped(window)
        numbers = self._numbers(window)
        row, column = divmod(int(np.abs(numbers).argmax()), numbers.shape[1])  # NaN counts as the largest
        number, row, column = numbers[row, column], window.top + row, window.left + column
        index = ", ".join(map(str, np.unravel_index(row * self.columns + column, self.tensor.shape)))
        value = self._read(Window(row, row + 1, column, column + 1))
        text = str(number if value.is_floating_point() else value.item())  # the fewest digits that give it back
        about = []
        if numbers.size > 1:
            about.append(f"largest of the {numbers.size:,} here, {np.count_nonzero(numbers == 0):,} of them zero")
        if self.rows > 1 and self.columns > 1:
            norms = (math.sqrt(each[at]) for each, at in zip(self.survey.squares, (row, column), strict=True))
            about += [f"{name} norm {norm:.4g}" for name, norm in zip(("row", "column"), norms, strict=True)]
        return f"[{index}] = {text}", " · ".join(about)


def _largest(sizes: Floats) -> list[tuple[tuple[int, int], float]]:
    flat = sizes.reshape(-1)
    places = np.argpartition(flat, -_LARGEST)[-_LARGEST:] if len(flat) > _LARGEST else np.arange(len(flat))
    return [(divmod(place, sizes.shape[1]), float(flat[place])) for place in places.tolist() if flat[place]]
