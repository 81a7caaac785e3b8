"""One pass of all calibration batches through a model, which gives the statistics of one layer at a time."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from workbench.analysis.calibration.lockstep import Run, StopForward
from workbench.analysis.calibration.moments import Moments, bytes_needed, not_finite
from workbench.analysis.calibration.products import Intercepting, Product
from workbench.analysis.calibration.teacher import Teacher, TeacherOutput, TeacherRecord
from workbench.analysis.calibration.weight_uses import ExecutionOrder, WeightUse
from workbench.analysis.measure.calibration_data import Batch, Calibration
from workbench.base.formatting import counted
from workbench.base.progress import progress
from workbench.model.journal import Journal
from workbench.model.running.observing import keeping_random_state
from workbench.model.running.snapshot import Snapshot

_LIVE_TENSORS = 4  # a run that waits holds about this many times its largest activation
_CONVOLUTION_ROWS = (1 << 16, 32)  # neighboring patches say much the same: use this many, or this many for each input
_CHUNK = 1 << 24  # elements of patches at a time
_GENERATED_WEIGHT = 0.5  # generated text is further from the real distribution


@dataclass
class _Call:
    product: Product
    output: Tensor | None = None


@dataclass
class Visit:
    """One product with a weight, on one batch."""

    run: Run
    product: Product
    target: Tensor | None = None  # (positions, channels)


class Sweep:
    """Ask for the weights in execution order. What is written to one, all later ones see.

    With `record`, the outputs are kept there, for when this model is the teacher of another sweep.
    """

    def __init__(
        self,
        student: Snapshot,
        execution: ExecutionOrder,
        calibration: Calibration,
        notes: list[str],
        teacher: Teacher | None = None,
        record: TeacherRecord | None = None,
    ) -> None:
        self.student, self._teacher, self._execution, self.calibration = student, teacher, execution, calibration
        self._notes, self._record = notes, record
        recorded = teacher.recording if teacher else None
        self._recorded = recorded if recorded and recorded.covers(execution.uses) else None
        streams = [use.residual for use in execution.uses if use.residual is not None]
        self._watchers = Counter(streams if teacher or record else ())
        self._batches = batches_within_budget(
            calibration, execution.bytes_per_element(with_teacher=bool(teacher)), notes
        )
        self._runs: list[tuple[Run, Run | None]] = []

    @contextmanager
    def uses(self, label: str | None) -> Iterator[Iterator[WeightUse]]:
        stops = {use.module for use in self._execution.uses if use.module is not None}

        def each(step: Callable[[], object]) -> Iterator[WeightUse]:
            for use in self._execution.uses:
                yield use
                step()

        with keeping_random_state(self.student.root), ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())

            def start(snapshot: Snapshot, batch: Batch) -> Run:
                run = Run(snapshot, batch, stops, set(self._watchers))
                stack.callback(run.close)
                return run

            teacher = self._teacher.snapshot if self._teacher and not self._recorded else None
            self._runs = [
                (start(self.student, batch), start(teacher, batch) if teacher else None) for batch in self._batches
            ]
            yield each(stack.enter_context(progress(label, len(self._execution.uses))))

    def moments(self, use: WeightUse, *, gram: bool = True) -> Moments:
        """With a teacher, they include its outputs as targets. A Gram matrix over the budget is left out."""
        needed, budget = bytes_needed(use.layout, use.weight), self.calibration.statistics_budget
        if gram and needed > budget:
            gram = False
            self._notes.append(
                f"{use.name!r} was ranked by the size of its inputs alone, and not refitted. To refit it, calibrate "
                f"with statistics_budget={needed}."
            )
        moments = Moments(use.layout, use.weight, gram=gram, targets=self._has_targets(use))
        for visit in self._visits(use):
            self._add(moments, use, visit)
        moments.finish(use.name, distributed=self.calibration.is_distributed)
        if use.layout.is_stack and (idle := int((moments.total_g == 0).sum())):
            self._notes.append(
                f"No calibration token reaches {idle} of the {use.layout.groups} experts in {use.name!r}, so those "
                "went by their weights alone."
            )
        return moments

    def _has_targets(self, use: WeightUse) -> bool:
        return self._teacher is not None and (not use.layout.is_stack or id(use.weight) in self._teacher.kept)

    def _visits(self, use: WeightUse) -> Iterator[Visit]:
        """Moves the runs on to the layer, so they can be asked for only once."""
        for run, teacher_run in self._runs:
            if use.layout.is_stack:
                yield from self._expert_visits(use, run, teacher_run)
                continue
            record = self._record if self._record and self._record.takes(use) else None
            calls = self._calls(run, self.student, use, outputs=record is not None)
            stream = _stream_of(use, run)
            for call in calls:
                if record and call.output is not None:
                    record.add(use, run.batch.number, TeacherOutput.of(use, call.product, call.output, stream))
            if self._teacher is None:
                yield from (Visit(run, call.product) for call in calls)
                continue
            for call, theirs in zip(calls, self._teacher_outputs(use, run.batch, teacher_run), strict=False):
                if (target := theirs.target(use, call.product, stream)) is not None:
                    yield Visit(run, call.product, target)
        if use.residual in self._watchers:
            self._forget(use.residual)

    def _teacher_outputs(self, use: WeightUse, batch: Batch, run: Run | None) -> list[TeacherOutput]:
        assert self._teacher is not None
        kept = partial(self._teacher.kept_outputs, use)
        if run is None:
            found = self._recorded.get(use, batch.number) if self._recorded else None
            return [found.cut(kept(found.product))] if found else []
        return [
            TeacherOutput.of(use, call.product, call.output, _stream_of(use, run), kept(call.product))
            for call in self._calls(run, self._teacher.snapshot, use, outputs=True)
            if call.output is not None
        ]

    def _expert_visits(self, use: WeightUse, run: Run, teacher_run: Run | None) -> Iterator[Visit]:
        """Each expert's own tokens. The two runs route them differently, so inputs and targets come from one run."""
        if teacher_run is None or self._teacher is None or not self._has_targets(use):
            for call in self._calls(run, self.student, use, outputs=False):
                yield Visit(run, replace(call.product, input=_routed_rows(call.product.input)))
            return
        kept, teacher = self._teacher.kept[id(use.weight)], self._teacher.snapshot
        columns, rows = (kept.get(axis, slice(None)) for axis in use.layout.axes)
        matrices = use.layout.matrices(teacher.values(use.weight))
        for call in self._calls(teacher_run, teacher, use, outputs=False):
            inputs = _routed_rows(call.product.input)
            target = inputs @ matrices[call.product.part][0, rows].T.to(inputs)
            yield Visit(run, replace(call.product, layout=use.layout, input=inputs[:, columns]), target)

    def write(self, use: WeightUse, tensor: Tensor, values: Tensor, journal: Journal) -> None:
        """Change the layer's weight, or another of its tensors, in the model and for the runs but not the teacher's."""
        if self._teacher is not None and not use.is_plain:  # past a plain layer, the teacher has its output already
            self._teacher.snapshot.unshare(tensor)
        journal.write(tensor, values)
        if (own := self.student.values(tensor)).data_ptr() != tensor.data_ptr():
            own.copy_(tensor)

    def _calls(self, run: Run, snapshot: Snapshot, use: WeightUse, *, outputs: bool) -> list[_Call]:
        calls: list[_Call] = []

        def note(product: Product, compute: Callable[[], Tensor]) -> Tensor:
            is_transposed = product.layout.input_axis != use.layout.input_axis  # as in a tied autoencoder
            if is_transposed or (product.layout.groups != use.layout.groups and snapshot is self.student):
                return compute()
            if use.is_plain and not outputs:
                calls.append(_Call(product))
                raise StopForward
            product.input = product.input if use.is_plain else product.input.clone()
            output = compute()
            calls.append(_Call(product, output.clone() if outputs else None))
            if use.call_count == 1 and not use.is_plain:
                raise StopForward
            return output

        if run.reach(use.module, self._execution.order):
            mode = Intercepting(snapshot.owners, {id(use.weight)}, note)
            copy = partial(_padding_marked, use, run.batch) if use.layout.is_stack else torch.clone
            run.call_pending(mode, keep_result=outputs and use.is_plain, copy=None if use.is_plain else copy)
        return calls

    def _rows(self, use: WeightUse, visit: Visit, positions: tuple[int, ...]) -> Tensor | None:
        """Which of the flattened positions count. None is all."""
        batch, product = visit.run.batch, visit.product
        count, rows = torch.Size(positions).numel(), None
        # Whatever its own layout, PyTorch's attention projects in with the batch first and out with it second.
        layout = "out_proj" in use.name if isinstance(use.module, nn.MultiheadAttention) else None
        real = batch.padding.real_rows(positions, in_decoder="decoder" in use.name, sequence_first=layout)
        if real is not None and not real.all() and not use.layout.is_stack:
            rows = real.nonzero()[:, 0]
        limit = max(_CONVOLUTION_ROWS[0], _CONVOLUTION_ROWS[1] * use.layout.inputs) // len(self._batches) + 1
        if product.options is not None and (available := count if rows is None else len(rows)) > limit:
            picked = torch.randperm(available, generator=torch.Generator().manual_seed(batch.number), device="cpu")[
                :limit
            ]
            rows = picked if rows is None else rows[picked]
        return rows

    def _add(self, moments: Moments, use: WeightUse, visit: Visit) -> None:
        product, target = visit.product, visit.target
        patches = product.patches()
        count = torch.Size(product.positions(patches)).numel()
        rows = self._rows(use, visit, product.positions(patches))
        weight = _GENERATED_WEIGHT if visit.run.batch.origin == "generated" else 1.0
        step = max(256, _CHUNK // (use.layout.inputs * use.layout.groups))
        chunks: Sequence[Tensor | None] = [None]
        if rows is not None or count > step:
            chunks = (torch.arange(count, device="cpu") if rows is None else rows).to(patches.device).split(step)
        for chunk in chunks:
            picks = slice(None) if chunk is None else chunk
            y_gro = None if target is None else target[picks].unflatten(1, (-1, use.layout.outputs)).movedim(1, 0)
            x_gri = product.input_rows(patches, chunk)
            moments.add(product.part, x_gri, y_gro, weight)

    def _forget(self, module: nn.Module | None) -> None:
        assert module is not None
        self._watchers[module] -= 1
        if not self._watchers[module]:
            for run in (each for pair in self._runs for each in pair if each is not None):
                run.inputs.pop(module, None)


def _stream_of(use: WeightUse, run: Run) -> Tensor | None:
    return None if use.residual is None else run.inputs.get(use.residual)


def _padding_marked(use: WeightUse, batch: Batch, tensor: Tensor) -> Tensor:
    """A copy of an argument of the experts' module. Routing reorders the tokens, so padding is marked with NaN."""
    if use.module is None or not tensor.is_floating_point() or tensor.ndim < 2:
        return tensor.clone()
    if any(each.ndim > 1 for child in use.module.children() for each in child.parameters()):  # it may mix tokens
        return tensor.clone()
    if tensor.isnan().any():
        raise not_finite(use.name)
    positions, experts = tensor.shape[:-1], use.layout.groups
    real = batch.padding.real_rows(positions, in_decoder="decoder" in use.name)
    if real is None and tensor.ndim == 2 and not len(tensor) % experts:  # every expert is given every token
        real = batch.padding.real_rows([len(tensor) // experts], in_decoder="decoder" in use.name)
        real = None if real is None else real.repeat(experts)
    return (
        tensor.clone() if real is None else tensor.masked_fill(~real.view(*positions, 1).to(tensor.device), torch.nan)
    )


def _routed_rows(inputs: Tensor) -> Tensor:
    """Without padding, and without the rows of zeros that stand for the tokens of other experts."""
    rows = inputs.flatten(0, -2) if inputs.ndim > 1 else inputs[None]
    return rows[(rows != 0).any(1) & ~rows.isnan().all(1)]


def bytes_while_waiting(batch: Batch, bytes_per_element: float) -> float:
    return _LIVE_TENSORS * bytes_per_element * batch.elements


def batches_within_budget(calibration: Calibration, bytes_per_element: float, notes: list[str]) -> list[Batch]:
    kept, size = list[Batch](), 0.0
    for batch in calibration.batches:
        size += bytes_while_waiting(batch, bytes_per_element)
        if not kept or size <= calibration.activation_budget:
            kept.append(batch)
    if len(kept) < len(calibration.batches):
        notes.append(
            f"Used {len(kept):,} of {counted(len(calibration.batches), 'calibration batch', 'calibration batches')}. "
            f"To use all, calibrate with activation_budget={int(size) + 1}."
        )
    return kept
