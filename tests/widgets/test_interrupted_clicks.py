import os
import random
import signal
import threading
import time

import pytest

from tests.models import mlp, rows, snapshot
from tests.widgets.fake_browser import Shown
from workbench import Workbench, widgets
from workbench.widgets import blocks
from workbench.widgets.panel import Panel


def interrupt():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.filterwarnings("ignore:Measuring was interrupted")
def test_the_metric_after_an_edit_can_be_interrupted_and_the_edit_is_said_to_stand():
    wb, ends = Workbench(mlp(), rows()), []

    def metric(model):
        if (model[0].weight == 0).any():
            interrupt()
            ends.append(True)
        return 1.0

    wb.set_metric(metric)
    header, shown = Shown(widgets.Header(wb)), Shown(widgets.PrunePanel(wb))
    shown.click("Apply")
    assert not ends
    assert shown.error.endswith(f"stands: {next(iter(wb.recipe)).code}")
    assert "not measured" in header.text.replace("\N{NO-BREAK SPACE}", " ")
    wb.undo()
    with pytest.raises(KeyboardInterrupt), pytest.warns(UserWarning, match="stands"):
        wb.prune(amount=0.3)


def test_an_edit_that_is_interrupted_is_said_to_leave_the_model_as_it_was():
    wb = Workbench(mlp(), rows())
    shown, before = Shown(widgets.ReplacePanel(wb, num_classes=7)), snapshot(wb.model)
    hook = wb.model.register_forward_pre_hook(lambda model, _: interrupt() if model[-1].out_features == 7 else None)
    shown.click("Replace head")
    hook.remove()
    assert shown.error == "Interrupted. The model is as it was."
    assert snapshot(wb.model) == before


def test_an_interrupted_drawing_offers_to_draw_again():
    class Slow(Panel):
        stops = iter([interrupt])

        def draw(self):
            next(self.stops, lambda: None)()
            yield blocks.text("Whole")

    shown = Shown.__new__(Shown)
    shown.panel = Slow(Workbench(mlp()))
    shown.panel._received(shown.panel, {"type": "shown"}, [])
    assert "Interrupted" in shown.error
    shown.click("Draw again")
    assert (shown.text, shown.error) == ("Whole", None)


def test_dozens_of_interrupts_of_measuring_the_curve_leave_the_model_as_it_was():
    wb = Workbench(mlp().train(), rows())
    wb.calibrate([rows()])
    shown, chance, stopped = Shown(widgets.ShrinkPanel(wb)), random.Random(0), 0

    def state():
        return snapshot(wb.model), [sorted(vars(module)) for module in wb.model.modules()]

    before, start = state(), time.perf_counter()
    shown.act("measure")
    seconds = min(time.perf_counter() - start, 0.2)
    usual = signal.signal(signal.SIGINT, signal.SIG_IGN)  # as in an idle kernel
    try:
        for _ in range(30):
            timer = threading.Timer(chance.uniform(0, seconds), os.kill, [os.getpid(), signal.SIGINT])
            wb.calibrate([rows() + chance.random()])  # so that nothing is remembered
            timer.start()
            shown.act("measure")
            timer.join()
            assert shown.error is None or shown.error.startswith("Interrupted")
            stopped += shown.error == "Interrupted. The model is as it was."
            assert state() == before
    finally:
        signal.signal(signal.SIGINT, usual)
    assert stopped
