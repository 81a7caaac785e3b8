"""Training a half-precision model with float32 master weights."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from workbench.base import arguments
from workbench.base.errors import WorkbenchError, quoted
from workbench.base.interrupts import uninterrupted
from workbench.model.structure.tree import Tree
from workbench.training.environment import model_device
from workbench.training.half_model import HalfModel
from workbench.training.optimizers import checked_optimizer, require_model_parameters

_after_step: "weakref.WeakKeyDictionary[Optimizer, list[Callable[[], None]]]" = weakref.WeakKeyDictionary()


def outside_master_step(optimizer: Optimizer, work: Callable[[], None]) -> None:
    """Do it now or, if master weights stand in the model for this step, once the model has its own again."""
    _after_step[optimizer].append(work) if optimizer in _after_step else work()


class MixedPrecision:
    """Turns the model to `dtype`, in place, and lets the optimizer update float32 copies of its weights.

    Norms stay in float32, and the model still takes and returns float32. Call `backward(loss)` and `step()` in place of
    `loss.backward()` and `optimizer.step()`. With `flat=True` the master weights are views of one buffer, as are their
    gradients. `scaler` is a `torch.amp.GradScaler`; by default there is one for float16, and none for bfloat16.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        dtype: torch.dtype = torch.float16,
        *,
        flat: bool = False,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        self.model, self.optimizer, self._flat = model, checked_optimizer(optimizer), arguments.flag("flat", flat)
        if dtype not in (torch.float16, torch.bfloat16):
            raise WorkbenchError(f"dtype must be torch.float16 or torch.bfloat16, but it is {dtype!r}.")
        if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
            raise WorkbenchError(f"scaler must be a torch.amp.GradScaler, but it is a {type(scaler).__name__}.")
        if isinstance(self.optimizer, torch.optim.LBFGS):
            raise WorkbenchError("L-BFGS runs the model within its step, which loss scaling does not allow.")
        require_model_parameters(self.optimizer, Tree(model))
        self.scaler = scaler or torch.amp.GradScaler(model_device(model).type, enabled=dtype == torch.float16)
        self._half = HalfModel(model, dtype)
        self._masters: dict[Tensor, Tensor] = {}
        self._gradients: dict[Tensor, Tensor] = {}  # with `flat`, the view that each master's gradient goes into
        self._stepping = self._stepped = False
        self._loading: Mapping[str, Any] = {}
        self._hooks = [
            self.optimizer.register_step_pre_hook(self._before_step),
            self.optimizer.register_load_state_dict_pre_hook(lambda _, state: setattr(self, "_loading", state)),
            self.optimizer.register_load_state_dict_post_hook(self._after_loading),
        ]
        self._catch_up()

    def backward(self, loss: Tensor) -> None:
        """Scale the loss and run the backward pass. Call it several times to accumulate gradients."""
        self._require_running()
        self.scaler.scale(loss).backward()

    def step(self, *, max_norm: float | None = None) -> bool:
        """Unscale the gradients, clip them to `max_norm`, and step. False if they overflowed and it was skipped."""
        limit = None if max_norm is None else arguments.number("max_norm", max_norm)
        self._catch_up()
        if all(parameter.grad is None for parameter in self._optimized()):
            raise WorkbenchError("There are no gradients to step on. Call backward(loss) first.")
        with uninterrupted(), self._masters_in_place() as postponed:
            self.scaler.unscale_(self.optimizer)
            if limit is not None:
                nn.utils.clip_grad_norm_(self._optimized(), limit)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            for parameter, master in self._masters.items():
                parameter.detach().copy_(master.detach())
        for work in postponed:
            work()
        return self._stepped

    def master_weights(self) -> dict[str, Tensor]:
        """The float32 weights of the half-precision parameters that train, by name. They are not copies."""
        self._catch_up()
        named = Tree(self.model).parameters.items()
        return {name: self._masters[parameter].detach() for name, parameter in named if parameter in self._masters}

    def to_float32(self) -> None:
        """End mixed precision. The model gets its master weights, and what was frozen comes back bit for bit."""
        self._catch_up()
        with uninterrupted():
            self._release(list(self._masters))
            self._half.to_float32()
            while self._hooks:
                self._hooks.pop().remove()

    def state_dict(self) -> dict[str, Any]:
        """The master weights and the scaler's state. Save it beside the model's and the optimizer's."""
        return {"version": 1, "masters": self.master_weights(), "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the saved master weights, into the model too, and the scaler's state."""
        if not isinstance(state, Mapping) or state.get("version") != 1 or "masters" not in state:
            raise WorkbenchError("This is not the state of a MixedPrecision that this release can read.")
        self._require_running()
        named, saved = Tree(self.model).parameters, state["masters"]
        if misfits := [name for name in saved if name not in named or named[name].shape != saved[name].shape]:
            raise WorkbenchError(f"The saved master weights do not fit this model: {quoted(misfits)}.")
        for name, values in saved.items():
            named[name].detach().copy_(values)
            if named[name] in self._masters and self._masters[named[name]].shape == values.shape:
                self._masters[named[name]].detach().copy_(values)
            else:  # it is frozen now, and may be unfrozen later in the resuming
                self._half.stash_float32(named[name], values.clone())
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def _optimized(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def _require_running(self) -> None:
        if not self._hooks:
            raise WorkbenchError("Mixed precision has ended with to_float32(). Make a new MixedPrecision.")

    def _catch_up(self) -> None:
        """The model is the truth: follow what was frozen, unfrozen, resized, pruned or loaded since the last step."""
        self._require_running()
        wanted = dict.fromkeys(p for p in self._optimized() if p.requires_grad and p.dtype == self._half.dtype)
        stale = [
            parameter
            for parameter, master in self._masters.items()
            if parameter not in wanted or (master.shape, master.device) != (parameter.shape, parameter.device)
        ]
        self._release(stale)
        for parameter, master in self._masters.items():
            HalfModel.reconcile(master.detach(), parameter)
        new = {p: self._half.pop_float32(p).requires_grad_() for p in wanted if p not in self._masters}
        self._masters |= new
        if self._flat and (new or stale):
            self._flatten()

    def _release(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            self._half.stash_float32(parameter, self._masters.pop(parameter).detach().clone())
            self._gradients.pop(parameter, None)

    def _flatten(self) -> None:
        for device in {parameter.device for parameter in self._masters}:
            here = [parameter for parameter in self._masters if parameter.device == device]
            weights = torch.cat([self._masters[parameter].detach().reshape(-1) for parameter in here])
            sizes = [parameter.numel() for parameter in here]
            views = zip(here, weights.split(sizes), torch.empty_like(weights).split(sizes), strict=True)
            for parameter, weight, gradient in views:
                self._masters[parameter] = weight.view(parameter.shape).detach().requires_grad_()
                self._gradients[parameter] = gradient.view(parameter.shape)

    @contextmanager
    def _masters_in_place(self) -> Iterator[list[Callable[[], None]]]:
        """For one step the masters stand in the model and the optimizer, so masks and frozen rows hold them too.

        At all other times both have the model's own parameters, and edits need know nothing of the masters.
        """
        for parameter, master in self._masters.items():
            if (gradient := parameter.grad) is not None:
                into_view = self._flat and not gradient.is_sparse
                master.grad = self._gradients[parameter].copy_(gradient) if into_view else gradient.float()
        self._exchange(self._masters)
        self._stepping, self._stepped = True, False
        try:
            yield _after_step.setdefault(self.optimizer, [])
        finally:
            self._stepping = False
            del _after_step[self.optimizer]
            self._exchange({master: parameter for parameter, master in self._masters.items()})
            for master in self._masters.values():
                master.grad = None

    def _exchange(self, others: Mapping[Tensor, Any]) -> None:
        for module in self.model.modules():
            own = module._parameters
            own.update({key: others[each] for key, each in own.items() if each is not None and each in others})
        for group in self.optimizer.param_groups:
            group["params"][:] = [others.get(each, each) for each in group["params"]]
        state = self.optimizer.state
        state.update({others[each]: state.pop(each) for each in list(state) if each in others})

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._stepping:
            raise WorkbenchError("Under MixedPrecision, call its step() in place of optimizer.step().")
        self._stepped = not getattr(optimizer, "found_inf", False)

    def _after_loading(self, optimizer: Optimizer) -> None:
        """PyTorch has rounded the moments to the dtype of the model's parameters. Put the exact ones back."""
        saved, self._loading = self._loading, {}
        numbers = [number for group in saved["param_groups"] for number in group["params"]]
        for number, parameter in zip(numbers, self._optimized(), strict=True):
            for key, value in saved["state"].get(number, {}).items():
                if isinstance(value, Tensor) and value.is_floating_point() and key != "step":
                    exact = torch.float32 if parameter.dtype == self._half.dtype else parameter.dtype
                    optimizer.state[parameter][key] = value.to(parameter.device, exact, copy=True)
