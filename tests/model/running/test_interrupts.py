"""Real SIGINTs in every long operation. For a longer search, set INTERRUPTS to the number for each operation."""

import contextlib
import gc
import os
import random
import signal
import sys
import time

import pytest
import torch
from torch import nn

from tests.interrupting import MARKS, Clock, process_state
from workbench import Workbench, surgery

TRIES = int(os.environ.get("INTERRUPTS", 3))
pytestmark = MARKS


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.drop, self.down = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(self.drop(self.norm(self.up(x)).relu()))


def data():
    return torch.randn(64, 8, generator=torch.Generator().manual_seed(0))


def calibrated():
    torch.manual_seed(0)
    wb = Workbench(nn.Sequential(nn.Sequential(Block(), Block()), nn.Linear(8, 3)), data()[:4])
    wb.calibrate(data().split(32), loss=lambda model, x: model(x).square().mean())
    return wb


OPERATIONS = {
    "shrink": lambda wb, _: wb.shrink(keep_params=0.7, points=0, multiple_of=1),
    "slim": lambda wb, _: wb.slim(amount=0.5, repair=False),
    "repair": lambda wb, _: wb.slim(amount=0.5),
    "prune best": lambda wb, _: wb.prune("0.0", 0.5, method="best"),
    "prune taylor": lambda wb, _: wb.prune(amount=0.5, method="taylor"),
    "sensitivity of groups": lambda wb, _: wb.sensitivity(amounts=[0.5]),
    "sensitivity of layers": lambda wb, _: wb.sensitivity(amounts=[0.5], method="wanda"),
    "calibrate": lambda wb, _: wb.calibrate(torch.utils.data.DataLoader(data(), 8, shuffle=True)),
    "block_scores": lambda wb, _: wb.block_scores(),
    "reestimate_norms": lambda wb, _: wb.reestimate_norms(),
    "remove": lambda wb, _: wb.remove("0.1"),
    "fold_norms": lambda wb, _: wb.fold_norms(),
    "dry run": lambda wb, _: wb.slim(amount=0.5, dry_run=True),
    "channel_groups": lambda wb, _: wb.channel_groups(),
    "export": lambda wb, folder: wb.export(folder / f"{time.monotonic_ns()}.pt2"),
    "check": lambda wb, _: wb.check(),
    "drift": lambda wb, _: wb.drift(),
    "activations": lambda wb, _: wb.activations("0.0.up"),
}


def model_state(model):
    modules = {
        path: (module.training, sorted(vars(module)), len(module._forward_hooks), len(module._forward_pre_hooks))
        for path, module in model.named_modules()
    }
    tensors = {
        name: (tensor.tolist(), tensor.requires_grad, tensor.grad is None)
        for name, tensor in model.state_dict(keep_vars=True).items()
    }
    return modules | tensors


class Boundary:
    """Interrupts where it hurts most: as a context manager's setup returns, or as its cleanup begins."""

    def __init__(self):
        self.length = 0

    def run(self, work, share=None):
        at, seen = None if share is None else int(share * self.length), 0

        def watch(frame, event, _):
            nonlocal seen
            if (event, frame.f_code.co_name) in (("return", "__enter__"), ("call", "__exit__")):
                seen += 1
                if seen - 1 == at:
                    sys.setprofile(None)
                    signal.raise_signal(signal.SIGINT)

        sys.setprofile(watch)
        try:
            work()
        finally:
            sys.setprofile(None)
        self.length = seen if share is None else self.length


@pytest.mark.parametrize("kind", [Clock, Boundary])
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_interrupt_leaves_the_model_and_the_process_as_they_were(name, kind, tmp_path):
    operation, interrupter, shares = OPERATIONS[name], kind(), random.Random(name)
    operation(calibrated(), tmp_path)  # the first run imports things
    whole = calibrated()
    interrupter.run(lambda: operation(whole, tmp_path))
    for _ in range(TRIES):
        wb = calibrated()
        model, process, kept = model_state(wb.model), process_state(), []
        try:
            interrupter.run(lambda wb=wb: operation(wb, tmp_path), shares.random())
        except KeyboardInterrupt as error:
            kept.append(error)  # as a notebook does, so that no cleanup is left to the garbage collector
        for _ in range(2):
            assert process_state() == process
            # An interrupt that comes after the edit is whole finds it in the history.
            assert model_state(wb.model) == (model_state(whole.model) if len(wb.recipe) else model)
            kept.clear()
            gc.collect(1)


def test_an_interrupt_that_had_to_wait_still_stops_the_work():
    @contextlib.contextmanager
    def interrupted_on_entry():
        signal.raise_signal(signal.SIGINT)
        try:
            yield
        finally:
            events.append("cleaned up")

    def metric(model):
        with interrupted_on_entry():
            for _ in range(2000):
                time.sleep(0.01)
            events.append("finished")
        return 0

    wb, events = calibrated(), []
    with pytest.raises(KeyboardInterrupt):
        surgery.shrink(wb.model, data(), [data()], keep_params=0.7, metric=metric)
    assert events == ["cleaned up"]
