"""The Fisher information of each channel of a layer's output, and of each pair of channels.

A backward pass of a random probe estimates it at every layer. It needs no labels, and it trains nothing.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workbench.analysis.calibration.products import Intercepting, Product
from workbench.analysis.calibration.weight_uses import WeightUse
from workbench.analysis.measure.calibration_data import Batch, Calibration
from workbench.analysis.measure.outputs import Predictions, predictions
from workbench.base.errors import WorkbenchError, describe_error
from workbench.base.interrupts import interrupt_safe
from workbench.base.progress import progress
from workbench.model.running.example import output_tensors
from workbench.model.running.observing import observing
from workbench.model.running.quick_products import quick_products
from workbench.model.running.snapshot import Snapshot
from workbench.tensors.ranks import from_all_ranks

ESTIMATING = "Estimating Fisher information"
# It is an average over positions, so a part of the data serves: this many samples, or a few with this many predictions.
_SAMPLES, _FEW_SAMPLES, _PREDICTIONS = 256, 8, 2048
_CORRELATION_WEIGHT = 0.8  # shrinks the correlations between a layer's outputs towards zero
_PAIRS_SHARE = 0.25  # of the statistics budget
_CHUNK = 1 << 19  # scores at a time, which stay in the cache


@dataclass
class OutputFisher:
    """By the id of each weight. An error's damage is the sum of channel weight times its mean square."""

    channels: dict[int, Tensor] = field(default_factory=dict)  # (groups, outputs)
    blocks: dict[nn.Module, Tensor] = field(default_factory=dict)  # the damage of skipping each
    # (3, input channels): the sums of the input's squared gradient, times 1, the input, and its square
    inputs: dict[int, Tensor] = field(default_factory=dict)
    pairs: dict[int, Tensor] = field(default_factory=dict)  # (outputs, outputs), with `channels` as its diagonal

    def whitener(self, use: WeightUse) -> Callable[[Tensor], Tensor]:
        """Mixes rows of the weight so that the plain square of an error in their outputs is its damage."""
        channels_go = self.channels.get(id(use.weight))
        if channels_go is None or channels_go.shape != (use.layout.groups, use.layout.outputs):  # cut since
            return lambda rows_goi: rows_goi.div(rows_goi.norm().clamp_min(1e-20))
        sizes_go1 = channels_go.sqrt()[:, :, None]
        if (pairs_oo := self.pairs.get(id(use.weight))) is not None:
            sizes_o = pairs_oo.diagonal().sqrt().clamp_min(1e-18)
            correlations_oo = (pairs_oo / sizes_o / sizes_o[:, None]).mul_(_CORRELATION_WEIGHT).fill_diagonal_(1)
            factor_oo, failure = torch.linalg.cholesky_ex(correlations_oo)
            if not failure:
                return lambda rows_goi: factor_oo.mT.to(rows_goi) @ (rows_goi * sizes_go1)
        return lambda rows_goi: rows_goi * sizes_go1


@interrupt_safe()
@torch.inference_mode(False)  # the backward pass could not add to sums that were made in that mode
def estimate_fisher(
    snapshot: Snapshot,
    uses: Sequence[WeightUse],
    calibration: Calibration,
    notes: list[str],
    blocks: Collection[nn.Module] = (),
    readers: Collection[WeightUse] = (),
) -> OutputFisher:
    """Of the `readers`, the input channels and the pairs of outputs are weighed too."""
    probe = _Probe(snapshot, uses, blocks, readers, int(_PAIRS_SHARE * calibration.statistics_budget))
    problem = ""
    given = calibration.batches
    samples, predicted, shown = 0, 0, 0
    with progress(ESTIMATING, 100) as step:
        for number, place in enumerate(np.random.default_rng(0).permutation(len(given)), 1):  # they may be sorted
            try:
                predicted += probe.run(given[place])
            except (RuntimeError, WorkbenchError) as error:
                problem = describe_error(error.__cause__ or error)
                break
            samples += given[place].samples
            done = max(number / len(given), samples / _SAMPLES, min(samples / _FEW_SAMPLES, predicted / _PREDICTIONS))
            step((now := min(100, int(100 * done))) - shown)
            shown = now
            if done >= 1:
                break
    found = probe.found
    if calibration.is_distributed:
        problem = max(from_all_ranks(problem))
        for sums in (found.channels, found.inputs, found.pairs, found.blocks, probe.totals):
            for tensor in sums.values():
                torch.distributed.all_reduce(tensor)
    total = sum(float(tensor.sum()) for tensor in found.channels.values())
    if problem or not 0 < total < torch.inf:
        notes.append(
            "Every layer's error was given the same weight, since a backward pass from the output failed "
            f"({problem or 'the gradient is zero or not finite'})."
        )
        return OutputFisher()
    if all(each.isfinite().all() for each in probe.totals.values()):
        _undo_normalization(found, probe.totals)
    return found


def _undo_normalization(found: OutputFisher, totals: Mapping[Any, Tensor]) -> None:
    """Undo the per-sample gradient normalization, so that layers are comparable."""
    for key, (plain, normalized) in totals.items():
        for sums in (found.blocks,) if isinstance(key, nn.Module) else (found.channels, found.inputs, found.pairs):
            if key in sums and normalized > 0:
                sums[key] *= plain / normalized


class _Probe:
    def __init__(
        self,
        snapshot: Snapshot,
        uses: Sequence[WeightUse],
        blocks: Collection[nn.Module],
        readers: Collection[WeightUse],
        bytes_for_pairs: int,
    ) -> None:
        self.found = OutputFisher()
        self._snapshot = snapshot
        for use in uses:
            shape, device = (use.layout.groups, use.layout.outputs), use.weight.device
            self.found.channels[id(use.weight)] = torch.zeros(shape, device=device)
        for use in readers:
            channels = use.layout.groups * use.layout.channels
            self.found.inputs[id(use.weight)] = torch.zeros(3, channels, device=use.weight.device)
        for use in sorted(readers, key=lambda use: (use.layout.outputs, use.name)):
            outputs = use.layout.outputs
            if use.layout.groups == 1 and (bytes_for_pairs := bytes_for_pairs - 4 * outputs**2) >= 0:
                self.found.pairs[id(use.weight)] = torch.zeros(outputs, outputs, device=use.weight.device)
        self.found.blocks = {block: torch.zeros((), device=next(block.parameters()).device) for block in blocks}
        # By weight or block: the sum of the squared gradient at its output, before and after per-sample normalization.
        owners: dict[Any, Tensor] = {**self.found.channels, **self.found.blocks}
        self.totals = {key: each.new_zeros(2) for key, each in owners.items()}
        self._layouts = {id(use.weight): use.layout for use in uses}

    def run(self, batch: Batch) -> int:
        """Returns the number of predictions."""
        root = self._snapshot.root
        self._batch, self._anchor = batch, torch.zeros((), requires_grad=True, device="cpu")
        self._squared_norms: Tensor | None = None  # of each sample's gradient, while only they are being summed
        instance = self._snapshot.instance(dict.fromkeys(self.found.blocks, self._watch_block))
        with quick_products(root, shared=False), observing(instance, gradients=True):
            with batch.blamed(), Intercepting(self._snapshot.owners, self._layouts, self._watch_product):
                made = predictions(root, batch.example.call(root), batch.padding)
            generator = torch.Generator().manual_seed(batch.number)
            made = [each for each in made if each.rows.requires_grad]
            if not made:
                raise RuntimeError("the output has no gradient")
            probes = [_direction(each, generator) for each in made]
            outputs = [each.rows for each in made]
            self._is_normalized = all(each.are_scores and len(each.rows) == batch.samples for each in made)
            if self._is_normalized:
                probes = self._normalized(outputs, probes)
            torch.autograd.grad(outputs, self._anchor, probes, allow_unused=True)
        return max(map(len, outputs))

    def _normalized(self, outputs: list[Tensor], probes: list[Tensor]) -> list[Tensor]:
        """Normalizes each sample's gradient. In a classifier, a few large ones would otherwise dominate."""
        self._squared_norms = squared_norms = torch.zeros(self._batch.samples, device=probes[0].device)
        torch.autograd.grad(outputs, self._anchor, probes, allow_unused=True, retain_graph=True)
        self._squared_norms = None
        scales = squared_norms.rsqrt().where(squared_norms > 0, 1)[:, None]
        return [(probe * scales.to(probe.device)).to(probe.dtype) for probe in probes]

    def _add_total(self, key: object, gradient: Tensor) -> None:
        if self._is_normalized:
            self.totals[key][int(self._squared_norms is None)] += torch.linalg.vector_norm(gradient.float()).square()

    def _add_squared_norms(self, squared_norms: Tensor, gradient: Tensor) -> None:
        for axis in (1, 0) if self._batch.padding.sequence_first and gradient.ndim == 3 else (0,):
            # A leading axis may also hold the positions or the windows of one sample after another.
            if gradient.ndim > 1 and gradient.shape[axis] % len(squared_norms) == 0:
                by_sample = gradient.movedim(axis, 0).reshape(len(squared_norms), -1)
                squared_norms += torch.linalg.vector_norm(by_sample.float(), dim=1).square().to(squared_norms)
                return

    def _watch_product(self, product: Product, compute: Callable[[], Tensor]) -> Tensor:
        output, key = compute(), id(product.weight)
        if not torch.is_grad_enabled() or product.layout != self._layouts[key]:
            return output
        is_whole = product.options is not None or product.layout.groups == 1
        if key in self.found.inputs and product.input.requires_grad and is_whole:
            self._watch_input(product, self.found.inputs[key])
        product.input = product.input.new_empty(0)  # the hook must not keep it alive

        def note(gradient: Tensor) -> None:
            self._add_total(key, gradient)
            if self._squared_norms is not None:
                return self._add_squared_norms(self._squared_norms, gradient)
            rows = product.output_rows(gradient).float()
            if key in self.found.pairs:
                self.found.pairs[key].addmm_(rows.T, rows)
            self.found.channels[key][product.part] += rows.square().sum(0).view(-1, product.layout.outputs)

        # The sum puts the output into a graph, though no weight needs a gradient.
        output = output + self._anchor.to(output.dtype)
        output.register_hook(note)
        return output

    def _watch_input(self, product: Product, sums: Tensor) -> None:
        values, version = product.input.detach(), product.input._version

        def note(gradient: Tensor) -> None:
            if self._squared_norms is None and values._version == version:
                term, rows = product.output_rows(gradient).float().square(), product.output_rows(values)
                sums[0] += term.sum(0)
                sums[1] += term.mul_(rows).sum(0)
                sums[2] += term.mul_(rows).sum(0)

        product.input.register_hook(note)

    def _watch_block(self, block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        before = output_tensors((args, kwargs))[0].detach().clone()
        result = forward(*args, **kwargs)
        after = output_tensors(result)[0]
        if after.requires_grad and after.shape == before.shape:
            change = after.detach() - before

            def note(gradient: Tensor) -> None:
                self._add_total(block, gradient)
                if self._squared_norms is None:
                    self.found.blocks[block] += (gradient.float() * change).square().sum()

            after.register_hook(note)
        else:
            self.found.blocks[block] += torch.inf
        return result


def _direction(made: Predictions, generator: torch.Generator) -> Tensor:
    """Random signs. For class scores they are shaped to the covariance of the softmax, at one length for every row."""
    rows = made.rows.detach()

    def signs(like: Tensor) -> Tensor:
        # Drawing is slow, so each byte that is drawn gives eight signs.
        drawn = torch.randint(256, (like.numel() // 8 + 1,), generator=generator, dtype=torch.uint8, device="cpu")
        bits = torch.from_numpy(np.unpackbits(drawn.numpy())[: like.numel()]).view(like.shape)
        return bits.to(like.device, torch.float32).mul_(2).sub_(1)

    if not made.are_scores:
        return (signs(rows) / rows.float().std(correction=0).clamp_min(1e-12)).to(rows.dtype)
    found, step = torch.empty_like(rows), max(1, _CHUNK // rows.shape[1])
    for scores, into in zip(rows.split(step), found.split(step), strict=True):
        probabilities = (
            scores.float().softmax(1).add_(1e-4 / rows.shape[1])
        )  # or a confident prediction would have no direction
        noise = probabilities.sqrt().mul_(signs(probabilities))
        noise.addcmul_(probabilities, noise.sum(1, keepdim=True) / probabilities.sum(1, keepdim=True), value=-1)
        into.copy_(noise.div_(noise.norm(dim=1, keepdim=True).clamp_min(1e-12)))
    return found
