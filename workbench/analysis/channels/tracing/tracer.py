"""Runs a model and applies a rule to every operator."""

import functools
import types
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from workbench.analysis.channels.tracing.fields import Field, varying
from workbench.analysis.channels.tracing.op_call import OpCall, OperatorRule, TracedTensor, lock_inputs
from workbench.analysis.channels.tracing.rules import rule_for
from workbench.analysis.channels.tracing.rules.reductions import MIXING
from workbench.analysis.channels.tracing.trace import ChannelTrace, Event, ForwardPass, ModuleCall, SizeDependence
from workbench.analysis.channels.tracing.unseen import lock_scripted, lock_unseen
from workbench.base.errors import WorkbenchError, describe_error
from workbench.model.running.instance import wrap_forward
from workbench.model.running.nested import tensors_in
from workbench.model.running.observing import observing
from workbench.model.running.runnable import RunnableModel
from workbench.model.running.skipped_products import for_shapes
from workbench.model.state.attention import SlimMultiheadAttention
from workbench.model.structure.layer_sizes import is_watched
from workbench.model.structure.reading_code import asks_for_its_mode
from workbench.tensors.dispatch import Intercept, Operator, family, written_positions

IN_THE_OUTPUT = "it is part of the model's output"
_IN_THE_LATENT = "it is part of the latent, which encode() returns or decode() takes"
_TAKES_SIZES = frozenset({"view", "_unsafe_view", "expand", "repeat", "zeros", "ones", "empty", "new_zeros", "full"})


def trace(runnable: RunnableModel) -> ChannelTrace:
    """Trace eval mode, and training mode too, since it may take other branches. The model is left as it was."""
    return for_shapes(runnable.model, lambda: _trace(runnable), runnable.example)


def _trace(runnable: RunnableModel) -> ChannelTrace:
    result = ChannelTrace()
    fields = {name: result.ledger.label(tensor.shape, name) for name, tensor in runnable.tensors.items()}
    try:
        result.passes.append(_Tracer(runnable, result, fields, training=False).run())
    except WorkbenchError:
        raise
    except Exception as error:
        raise WorkbenchError(
            f"The model does not run on the example inputs ({describe_error(error)}), so its channels cannot be "
            "followed. Give inputs on which it runs with wb.set_inputs()."
        ) from error
    if not result.passes[0].output_shapes:
        raise WorkbenchError(
            "The model returned no tensor, so a cut could not be checked. "
            "Pass forward= a function that calls the model and returns its output tensors."
        )
    try:
        idle = any(isinstance(own, nn.Parameter) and name not in result.used for name, own in runnable.tensors.items())
        if idle or any(map(asks_for_its_mode, runnable.paths)):
            training = _Tracer(runnable, result, fields, training=True).run()
            if training.operators != result.passes[0].operators:
                result.passes.append(training)
    except Exception as error:  # many models need labels to train; what did not run is protected below
        result.training_error = describe_error(error)
    lock_scripted(runnable, result)
    lock_unseen(runnable, result)
    return result


@functools.cache
def _describe(operator: Operator) -> tuple[str, OperatorRule, list[int]]:
    return family(operator), rule_for(operator), written_positions(operator)


class _Tracer:
    def __init__(
        self, runnable: RunnableModel, trace: ChannelTrace, fields: dict[str, list[Field]], *, training: bool
    ) -> None:
        self.runnable, self.trace, self.ledger, self.labeled = runnable, trace, trace.ledger, fields
        self.record = ForwardPass(training)
        self.scopes = [runnable.model]
        self.sealed: set[nn.Module] = set()  # scopes that are in the middle of a call of a Sequential
        self.traced_tensors: dict[int, tuple[Callable[[], Tensor | None], TracedTensor]] = {}
        self.names: dict[int, str] = {}
        self.storages: dict[int, str] = {}
        self.backups: dict[str, Tensor] = {}

    def run(self) -> ForwardPass:
        runnable = self.runnable
        own = runnable.tensors.items()
        copies = {name: tensor.detach().clone() for name, tensor in own if not isinstance(tensor, nn.Parameter)}
        for name, tensor in {**runnable.tensors, **copies}.items():
            # No weak reference here: one would stop the tensor from being resized in place.
            self.traced_tensors[id(tensor)] = (
                lambda held=tensor: held,  # type: ignore[misc]
                TracedTensor(self.labeled[name], tuple(tensor.shape), True),
            )
            self.names[id(tensor)] = name
            if name not in copies and (address := _address(tensor)):
                self.storages[address] = name
        self.ledger.place = ""
        with observing(runnable.instance(copies, training=self.record.training)), ExitStack() as stack:
            stack.callback(self._restore_weights)
            for module in runnable.paths:
                if type(module) is nn.MultiheadAttention:
                    vars(module)["forward"] = types.MethodType(SlimMultiheadAttention.forward, module)
                wrap_forward(module, self._watched if is_watched(module) else self._named)
            self._lock_latent(runnable.model)
            with Intercept(self._operator):
                outputs = tensors_in(runnable.run(), objects=True)
        # These go first: whatever else holds a channel, this is the reason that no other input would change.
        self.ledger.locks[:0] = [(field, IN_THE_OUTPUT) for output in outputs for field in self._fields(output)]
        for traced in filter(None, map(self._traced, outputs)):
            self.ledger.locks += [(field, "the model's output holds positions in it") for field in traced.positions_in]
            self._note_use(traced)
        if any(not output.is_meta for output in outputs):
            _refuse_offloaded(runnable)
        self.record.output_shapes = [tuple(output.shape) for output in outputs]
        return self.record

    def _lock_latent(self, model: Any) -> None:
        """An autoencoder's latent is an output too: other models make it and read it."""
        if not all(callable(getattr(type(model), name, None)) for name in ("encode", "decode")):
            return
        encode, decode = model.encode, model.decode

        def locked(latent: Any) -> Any:
            found = (field for tensor in tensors_in(latent, objects=True) for field in self._fields(tensor))
            self.ledger.locks += [(field, _IN_THE_LATENT) for field in found]
            return latent

        vars(model)["encode"] = lambda *args, **kwargs: locked(encode(*args, **kwargs))
        vars(model)["decode"] = lambda *args, **kwargs: decode(*locked(args), **locked(kwargs))

    def _restore_weights(self) -> None:
        for name, backup in self.backups.items():
            self.runnable.tensors[name].data.copy_(backup)

    def _traced(self, tensor: Tensor) -> TracedTensor | None:
        entry = self.traced_tensors.get(id(tensor))
        return entry[1] if entry and entry[0]() is tensor else None

    def _note_use(self, traced: TracedTensor) -> None:
        """A statistic that is thrown away harms nothing. `nn.MultiheadAttention` takes one over its heads."""
        self.ledger.inexact += traced.inexact
        traced.inexact.clear()

    def _fields(self, tensor: Tensor) -> list[Field]:
        traced = self._traced(tensor)
        return traced.fields if traced else []

    def _note(
        self, scope: nn.Module, size_dependence: SizeDependence, fields: list[Field], shape: tuple[int, ...]
    ) -> None:
        event = Event(len(self.record.calls), size_dependence, fields, shape, scope in self.sealed)
        self.record.events.setdefault(scope, []).append(event)

    def _note_border(self, tensors: list[Tensor]) -> list[list[Field]]:
        """What enters or leaves a module is seen by its code and by its caller's."""
        found = [self._fields(tensor) for tensor in tensors]
        for tensor, fields in zip(tensors, found, strict=True):
            for scope in self.scopes[-2:]:
                self._note(scope, SizeDependence.NONE, fields, tuple(tensor.shape))
        return found

    def _named(self, module: nn.Module, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer, self.ledger.place = self.ledger.place, self.runnable.paths[module]
        try:
            if isinstance(module, nn.RNNBase):  # the fused kernels hide the gates
                with torch.backends.mkldnn.flags(False, allow_tf32=None), torch.backends.cudnn.flags(enabled=False):
                    return forward(*args, **kwargs)
            if getattr(forward, "__func__", None) is nn.Sequential.forward and self.scopes[-1] not in self.sealed:
                return self._sequence(forward, args, kwargs)
            return forward(*args, **kwargs)
        finally:
            self.ledger.place = outer

    def _sequence(self, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        scope, taken = self.scopes[-1], tensors_in((args, kwargs))
        self.sealed.add(scope)
        try:
            output = forward(*args, **kwargs)
        finally:
            self.sealed.discard(scope)
        for tensor in taken + tensors_in(output):
            self._note(scope, SizeDependence.NONE, self._fields(tensor), tuple(tensor.shape))
        return output

    def _watched(self, module: nn.Module, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.scopes.append(module)
        try:
            call = ModuleCall(module, self._note_border(tensors_in((args, kwargs))))
            self.record.calls.append(call)
            output = self._named(module, forward, args, kwargs)
            call.outputs = self._note_border(tensors_in(output))
            return output
        finally:
            self.scopes.pop()

    def _operator(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, rule, written = _describe(operator)
        for position in written:
            self._protect(args[position] if position < len(args) else kwargs.get("out"))
        result = operator(*args, **kwargs)
        inputs = (
            _flat(args) + _flat([value for key, value in kwargs.items() if key != "out"]) if kwargs else _flat(args)
        )
        traced_inputs = {}
        for tensor in inputs:
            if traced := self._traced(tensor):
                traced_inputs[id(tensor)] = traced
                self.ledger.lock(traced.positions_in, "positions in it are used")
                self._note_use(traced)
                if owner := self.names.get(id(tensor)):
                    self.trace.used.setdefault(owner, len(self.trace.used))
        op = OpCall(operator, name, args, kwargs, inputs, _flat([result]), traced_inputs, self.ledger)
        try:
            rule(op)
        except (IndexError, ValueError, TypeError, AttributeError) as error:  # an overload unknown to the rule
            op.given.clear()
            lock_inputs(op, f"the rule for the operator {name!r} fails ({describe_error(error)})")
        self._keep(op)
        return result

    def _keep(self, op: OpCall) -> None:
        record = self.record
        record.operators.append(op.name)
        record.costs += op.costs
        if op.name in MIXING:
            record.mixed.setdefault(self.scopes[-1], []).append(op.mixed)
        weight = all(op.is_weight(tensor) for tensor in op.inputs if tensor.ndim) and (
            any(tensor.ndim for tensor in op.inputs) and not op.name.startswith("new_")
        )
        for position, output in enumerate(op.outputs):
            fields, shape = op.given.get(position, []), tuple(output.shape)
            if id(output) not in self.names:
                self.traced_tensors[id(output)] = (
                    weakref.ref(output),
                    TracedTensor(fields, shape, weight, op.positions_in * position, op.inexact),
                )
            if fields:
                self.trace.dtypes.add(output.dtype)
                size_dependence = SizeDependence.NONE
                if op.name in _TAKES_SIZES:
                    regrouped = any(len(varying(field)) > 1 or _repeats(field) for field in fields)
                    size_dependence = SizeDependence.SPLIT if regrouped else SizeDependence.RESHAPE
                self._note(self.scopes[-1], size_dependence, fields, shape)
        for labels in op.sizes:
            self._note(self.scopes[-1], SizeDependence.SPLIT, [labels], labels.shape)

    def _protect(self, written: Any) -> None:
        """Some models rescale their own weights as they run. Tracing them must not."""
        name = self.storages.get(_address(written)) if isinstance(written, Tensor) else None
        if name is not None and name not in self.backups:
            self.backups[name] = self.runnable.tensors[name].detach().clone()
            self.trace.overwritten.add(name)


class OutputTracer(_Tracer):
    """One run in eval mode, which keeps the fields of what every call of every module returns."""

    def __init__(self, runnable: RunnableModel) -> None:
        result = ChannelTrace()
        fields = {name: result.ledger.label(tensor.shape, name) for name, tensor in runnable.tensors.items()}
        super().__init__(runnable, result, fields, training=False)
        self.outputs: dict[nn.Module, list[list[list[Field]]]] = {}  # by call, then by tensor

    def _named(self, module: nn.Module, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = super()._named(module, forward, args, kwargs)
        self.outputs.setdefault(module, []).append([self._fields(each) for each in tensors_in(output, objects=True)])
        return output


def _refuse_offloaded(runnable: RunnableModel) -> None:
    for name, tensor in runnable.tensors.items():
        if tensor.is_meta and isinstance(tensor, nn.Parameter):
            raise WorkbenchError(
                f"{name!r} is on the meta device while the model runs with real values, as offloading leaves it, so it "
                "cannot be cut. Load the whole model, or plan on one that is wholly on the meta device."
            )


def _repeats(field: Field) -> bool:
    """Whether neighbors share a label, as the channels of one head do."""
    return bool(field.flat[0] == field.flat[1])


def _address(tensor: Tensor) -> int:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_meta
    return tensor.untyped_storage().data_ptr() if plain else 0


def _flat(values: Any) -> list[Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += [member for member in value if isinstance(member, Tensor)]
    return tensors
