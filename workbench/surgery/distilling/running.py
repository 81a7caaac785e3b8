"""Runs the student and the teacher on a batch, and gives the loss between them."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench.analysis.measure.calibration_data import Batch
from workbench.analysis.measure.outputs import Predictions
from workbench.base.errors import WorkbenchError, describe_error
from workbench.model.running.example import Example, output_tensors
from workbench.model.running.instance import Instance
from workbench.model.running.observing import observing
from workbench.model.running.quick_products import quick_products
from workbench.model.running.snapshot import Snapshot
from workbench.model.structure.tree import Layer, Tree, device_of
from workbench.surgery.distilling.hidden import HiddenLoss, as_rows, has_blocks, pair_blocks
from workbench.surgery.distilling.losses import Outputs, output_loss, outputs_of
from workbench.surgery.distilling.student import Student
from workbench.surgery.distilling.teacher import DistillationTeacher
from workbench.tensors.batches import map_tensors
from workbench.tensors.chunks import total_elements

CACHE_BYTES = 2 << 30  # of the teacher's outputs, on the CPU
_CLASSIFIER_HIDDEN, _NARROW = 10.0, 10  # its weight, where the logits are that many times fewer than the states
_WORTH_AUTOCAST = 1 << 22  # parameters; below this the casts cost more than they save


class TeacherOutputs(NamedTuple):
    outputs: Outputs
    hidden: dict[Layer, Tensor]


class LossOptions(NamedTuple):
    logits: bool | None
    temperature: float
    hidden: float
    autocast: bool


class ModelPair:
    """Both models run in eval mode: dropout would only add noise, and BatchNorm keeps the statistics that it has."""

    def __init__(self, student: Student, teacher: DistillationTeacher, options: LossOptions) -> None:
        self._student, self._teacher, self._options = student, teacher, options
        pairs = pair_blocks(student.tree, teacher.tree) if options.hidden else []
        self._hidden = {pair: HiddenLoss() for pair in pairs}
        self._cache: dict[Batch, TeacherOutputs] = {}
        self._room = CACHE_BYTES
        self._dtypes = _dtype(student.tree), _dtype(teacher.tree)
        self.matched: dict[str, str] = {}
        self.measure = ""

    def held_out_loss(self, batches: Iterable[Batch]) -> float:
        """Of the outputs alone, in the model's own precision. Each batch counts by its rows."""
        total, rows, snapshot = 0.0, 0, self._student.snapshot
        for batch in batches:
            theirs = self._teacher_run(batch, training=False, keep=True)
            instance = _recording(snapshot, [], batch)[0]
            with quick_products(snapshot.root, shared=False), observing(instance), batch.blamed():
                output = batch.example.call(snapshot.root)
                ours = outputs_of(snapshot.root, output, batch.padding, self._options.logits)
                total += len(ours[0].rows) * float(self._output_loss(ours, theirs))
            rows += len(ours[0].rows)
            is_kl = ours[0].are_scores or theirs.outputs[0].are_scores
            self.measure = "KL divergence" if is_kl else "squared relative error"
        return total / rows

    def backward(self, batch: Batch, *, keep: bool) -> float:
        """Gives the student its gradients, and returns the loss of the outputs. With `keep`, the batch comes again."""
        theirs, snapshot = self._teacher_run(batch, training=True, keep=keep), self._student.snapshot
        instance, hidden = _recording(snapshot, [ours for ours, _ in self._hidden], batch)
        for module, state in instance.states.items():
            if isinstance(module, nn.RNNBase):  # cuDNN has no backward pass in eval mode
                state.update(training=True, dropout=0.0)
        with quick_products(snapshot.root, shared=False), observing(instance, gradients=True):
            with self._precision(snapshot, True), batch.blamed():
                output = batch.example.call(snapshot.root)
            loss = self._output_loss(outputs_of(snapshot.root, output, batch.padding, self._options.logits), theirs)
            del output
            total = loss + self._hidden_loss(dict(hidden), theirs.hidden, loss) if self._hidden else loss
            try:
                self._student.backward(total)
            except RuntimeError as error:
                raise WorkbenchError(f"The model's backward pass fails ({describe_error(error)}).") from error
        return float(loss.detach())

    def _output_loss(self, ours: Outputs, theirs: TeacherOutputs) -> Tensor:
        targets = dict(theirs.outputs)
        for key in ours.keys() & targets.keys():
            rows = self._teacher.kept_columns(targets[key].rows, ours[key].rows.shape[1], self._student.numbering)
            targets[key] = targets[key]._replace(rows=rows)
        return output_loss(ours, targets, self._teacher.name, self._options.temperature)

    def _hidden_loss(self, ours: dict[Layer, Tensor], theirs: dict[Layer, Tensor], like: Tensor) -> Tensor:
        terms = []
        for (block, other), loss in self._hidden.items():
            if block in ours and other in theirs and len(ours[block]) == len(theirs[other]) > 0:
                terms.append(loss(ours[block], theirs[other]).to(like))
                self.matched[block.path] = other.path
        return self._options.hidden * torch.stack(terms).mean() if terms else like.new_zeros(())

    def _teacher_run(self, batch: Batch, *, training: bool, keep: bool) -> TeacherOutputs:
        if batch in self._cache:
            return self._cache[batch]
        snapshot, (ours, theirs) = self._teacher.snapshot, self._dtypes
        instance, hidden = _recording(snapshot, [other for _, other in self._hidden] if training else [], batch)
        inputs = self._teacher.inputs(batch.example.inputs, self._student.numbering)
        if theirs not in (ours, None):
            inputs = map_tensors(lambda each: each.to(theirs) if each.dtype == ours else each, inputs)
        with quick_products(snapshot.root, shared=False), observing(instance):
            try:
                with self._precision(snapshot, training):
                    output = Example(inputs, batch.example.forward).call(snapshot.root)
            except Exception as error:
                raise WorkbenchError(
                    f"{self._teacher.name.capitalize()} rejects batch {batch.number} ({describe_error(error)}). The "
                    "model and its teacher must take the same inputs. Pass unpack=fn to take a batch apart."
                ) from error
            found = TeacherOutputs(outputs_of(snapshot.root, output, batch.padding, self._options.logits), hidden)
        size = sum(each.nbytes for each in (*hidden.values(), *(rows for rows, _ in found.outputs.values())))
        if keep and size <= self._room:
            self._room -= size
            outputs = {key: Predictions(rows.cpu(), flag) for key, (rows, flag) in found.outputs.items()}
            self._cache[batch] = TeacherOutputs(outputs, {block: rows.cpu() for block, rows in hidden.items()})
        return found

    def _precision(self, snapshot: Snapshot, training: bool) -> AbstractContextManager[object]:
        device = device_of(snapshot.root)
        is_on = training and self._options.autocast and device is not None
        return torch.autocast(device.type, torch.bfloat16) if is_on and device else nullcontext()


def with_default_hidden(
    student: Student, teacher: DistillationTeacher, options: LossOptions, batch: Batch
) -> LossOptions:
    """A classifier's few logits say little more than a label, so a student overfits them. Its blocks say much more."""
    if type(student.tree.root.module) is not type(teacher.tree.root.module) or not has_blocks(student.tree):
        return options
    matching = options._replace(hidden=_CLASSIFIER_HIDDEN)
    outputs, hidden = ModelPair(student, teacher, matching)._teacher_run(batch, training=True, keep=False)
    largest = max((rows.numel() for rows in hidden.values()), default=0)
    is_narrow = _NARROW * sum(rows.numel() for rows, _ in outputs.values()) < largest
    return matching if is_narrow and outputs[0].are_scores else options


def is_autocast_faster(tree: Tree) -> bool:
    """For a large float32 model, on hardware that multiplies in bfloat16."""
    device, size = device_of(tree.model), total_elements(tree.parameters.values())
    if device is None or size < _WORTH_AUTOCAST or _dtype(tree) != torch.float32:
        return False
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    features: Any = getattr(torch.cpu, "get_capabilities", dict)()  # older versions of PyTorch cannot tell
    return device.type == "cpu" and bool(features.get("amx_bf16") or features.get("avx512_bf16"))


def _dtype(tree: Tree) -> torch.dtype | None:
    return next((each.dtype for each in tree.parameters.values() if each.is_floating_point()), None)


def _recording(snapshot: Snapshot, blocks: list[Layer], batch: Batch) -> tuple[Instance, dict[Layer, Tensor]]:
    """An instance whose run fills the dict with what these blocks return."""
    found: dict[Layer, Tensor] = {}

    def record(block: Layer, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        for state in output_tensors(result)[:1]:
            if state.is_floating_point() and state.ndim > 1 and state.numel():
                found[block] = as_rows(state, block, batch.padding)
        return result

    instance = snapshot.instance({block.module: functools.partial(record, block) for block in blocks})
    return dataclasses.replace(instance, seed=batch.number), found  # both models draw the same masks or noise
