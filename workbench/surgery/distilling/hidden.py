"""Matching hidden states: which block of the student goes with which of the teacher, and across which widths."""

import itertools
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from workbench.analysis.measure.padding import Padding
from workbench.model.structure import kinds
from workbench.model.structure.blocks import Structure
from workbench.model.structure.tree import Layer, Tree
from workbench.tensors.casting import widened

_RIDGE, _MEMORY, _REFIT_EVERY = 0.01, 0.95, 16


def pair_blocks(ours: Tree, theirs: Tree) -> list[tuple[Layer, Layer]]:
    """A block that the teacher has too goes with itself, and the last of a list with the teacher's last.

    Other blocks are spread evenly over the teacher's depth. A model that repeats no block pairs its top-level layers.
    """
    pairs: list[tuple[Layer, Layer]] = []
    own_lists, their_lists = _block_lists(ours), _block_lists(theirs)
    namesakes = {path: theirs.layers[path].children for path in own_lists if path in theirs.layers}
    namesakes |= {p: each for p, each in their_lists.items() if p in ours.layers}
    if not namesakes:  # another architecture: the lists pair from the output back
        namesakes = dict(zip(reversed(own_lists), reversed(their_lists.values()), strict=False))
    for path, others in namesakes.items():
        blocks, others = own_lists.get(path) or _weighted(ours.layers[path].children), _weighted(others)
        known = {other.module: other for other in others}
        for number, block in enumerate(blocks if others else (), 1):
            even = others[-(-number * len(others) // len(blocks)) - 1]
            pairs.append((block, even if number == len(blocks) else known.get(block.module, even)))
    if pairs:
        return pairs
    known = {layer.module: layer for layer in theirs.layers.values()}
    found = ((each, known.get(each.module) or theirs.layers.get(each.path)) for each in _weighted(ours.root.children))
    return [(layer, other) for layer, other in found if other][:-1]


def has_blocks(tree: Tree) -> bool:
    return bool(_block_lists(tree))


def _weighted(layers: Iterable[Layer]) -> list[Layer]:
    return [layer for layer in layers if any(True for _ in layer.module.parameters())]


def _block_lists(tree: Tree) -> dict[str, list[Layer]]:
    """The outermost repeated blocks, by the path of their parent. Experts are inside those, and are left out."""
    structure, found, waiting = Structure(), {}, [tree.root]
    while waiting:
        layer = waiting.pop()
        repeated = structure.repeated(layer)
        blocks = [child for child in layer.children if child in repeated and not structure.is_stage(child)]
        if blocks and "expert" not in layer.name.lower():
            found[layer.path] = blocks
        waiting += [child for child in reversed(layer.children) if child not in blocks]
    return found


def as_rows(state: Tensor, block: Layer, padding: Padding) -> Tensor:
    """A copy with a row for each token or pixel, and none for padding."""
    is_channels_first = state.ndim > 2 and state.shape[1] in _conv_widths(block.module, state.shape[-1])
    state = state.movedim(1, -1) if is_channels_first else state
    real = padding.real_rows(state.shape[:-1], in_decoder="decoder" in block.path) if state.ndim > 2 else None
    rows = state.reshape(-1, state.shape[-1])
    return rows.clone() if real is None else rows[real.to(rows.device)]


def _conv_widths(block: nn.Module, last: int) -> set[int]:
    """Empty if a linear layer may have made the last axis, and no convolution ends the block."""
    layers = [each for each in block.modules() if kinds.is_conv(each) or kinds.is_linear(each)]
    linear = (each.weight.shape for each in layers if kinds.is_linear(each) and isinstance(each.weight, Tensor))
    if last in itertools.chain.from_iterable(linear):
        return set()
    return {getattr(each, "out_channels", 0) for each in layers} | {getattr(block, "num_features", 0)}


class HiddenLoss:
    """The squared relative error of one pair of hidden states.

    Where the channels differ, the student's are projected on the teacher's by a ridge regression on recent batches.
    """

    def __init__(self) -> None:
        self._is_direct: bool | None = None
        self._moments: tuple[Tensor, Tensor] | None = None
        self._calls = 0

    def __call__(self, rows: Tensor, target: Tensor) -> Tensor:
        rows = widened(rows)
        target = target.to(rows)
        sizes = target.square().sum(1)
        # Each row counts alike, or a few huge activations would be all that is matched.
        weights = 1 / sizes.clamp_min(torch.maximum(sizes.median(), sizes.mean() / 100)).clamp_min(1e-12)
        if self._is_direct is None:
            self._is_direct = rows.shape == target.shape and _agreement(rows.detach(), target) > 0.25
        if not self._is_direct:
            rows = nn.functional.pad(rows, (0, 1), value=1.0)
            rows = rows @ self._projection(rows.detach(), target, weights)
        return ((rows - target).square().sum(1) * weights).mean()

    def _projection(self, rows: Tensor, target: Tensor, weights: Tensor) -> Tensor:
        weighted = (rows * weights[:, None]).T
        gram, cross = weighted @ rows, weighted @ target
        if self._moments is not None:
            gram, cross = gram + _MEMORY * self._moments[0], cross + _MEMORY * self._moments[1]
        self._moments, self._calls = (gram, cross), self._calls + 1
        if self._calls < _REFIT_EVERY // 2 or self._calls % _REFIT_EVERY == 0:
            ridge = _RIDGE * gram.diagonal() + 1e-6 * gram.diagonal().mean()
            self._matrix: Tensor = torch.linalg.solve_ex(gram + ridge.diag(), cross).result
        return self._matrix


def _agreement(rows: Tensor, target: Tensor) -> float:
    """The mean correlation of a channel with its namesake. It is near zero for models that were trained apart."""
    ours, theirs = (each - each.mean(0) for each in (rows, target))
    return float(nn.functional.cosine_similarity(ours, theirs, dim=0).mean())
