"""Clicks that reach a running loop, with the kernel's state played by the test."""

import asyncio
import contextlib

import pytest
import torch
from torch import nn, optim

from tests.widgets.fake_browser import Shown
from workbench import Workbench, training
from workbench.base import pacing
from workbench.widgets import FreezePanel, Header, HistoryPanel, PrunePanel, RatesPanel, TrainPanel
from workbench.widgets.kernel import kernel


@pytest.fixture
def wb():
    return Workbench(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), torch.ones(1, 4))


@contextlib.contextmanager
def cell():
    kernel()._cell_started(type("Info", (), {"cell_id": "loop"}))
    try:
        yield
    finally:
        kernel()._cell_ended(None)


def step(wb, optimizer):
    """Returns how far plain SGD moves the last bias, whose gradient is 1: the rate that it really used."""
    before = wb.model[1].bias[0].item()
    optimizer.zero_grad()
    wb.model(torch.ones(1, 4)).sum().backward()
    optimizer.step()
    return before - wb.model[1].bias[0].item()


def steer(watcher):
    asyncio.run(watcher.steer())


def type_in(shown, label, value):
    [found] = [block for block in shown.blocks("editable") if block["label"] == label]
    assert not found.get("disabled")
    shown.act(*found["action"], value)


@pytest.mark.parametrize("planned", [True, False])
@pytest.mark.parametrize(
    "schedule",
    [lambda o: optim.lr_scheduler.LambdaLR(o, lambda n: 0.5**n), lambda o: optim.lr_scheduler.ExponentialLR(o, 0.5)],
)
def test_a_typed_rate_is_the_next_steps_and_the_schedule_carries_on_from_it(wb, planned, schedule):
    wb.group("1", name="head", lr=0.1, weight_decay=0)
    optimizer = optim.SGD(wb.param_groups()) if planned else optim.SGD(wb.model.parameters(), 0.1)
    scheduler, shown, history = schedule(optimizer), Shown(TrainPanel(wb)), Shown(HistoryPanel(wb))
    watcher, used = wb.watch(optimizer, every=100), []
    with cell():
        for number in range(1, 5):
            steer(watcher)
            if number == 2:  # it arrives while this step is being computed
                type_in(shown, "Rate of head" if planned else "Rate of group 0", 0.4)
            used.append(step(wb, optimizer))
            scheduler.step()
    assert used == pytest.approx([0.1, 0.05, 0.4, 0.2], rel=1e-4)
    [(at, code)] = watcher.steered
    assert at == 3
    assert (watcher.samples[-1].step, max(watcher.samples[-1].rates.values())) == (3, 0.4)
    assert all(chart["marks"] == [[3, code]] for chart in shown.blocks("lines"))
    assert [line.get_xdata()[0] for line in wb.plot_watch().axes[0].lines[1:]] == [3]
    assert (f"{code}  # before step 3" if planned else code) in history.text


def test_freezing_takes_effect_before_the_next_step_while_a_schedule_edits_the_model(wb):
    optimizer, pruning = optim.SGD(wb.param_groups(), momentum=0.9), training.GradualPruning(wb, "1", amount=0.5, end=9)
    shown, watcher, moved = Shown(FreezePanel(wb)), wb.watch(optimizer), []
    with cell():
        for number in range(1, 6):
            steer(watcher)
            if number in (1, 3):
                shown.act("freeze" if number == 1 else "unfreeze", pick=["0"])
            before = wb.model[0].weight.clone()
            step(wb, optimizer)
            pruning.step()
            moved.append(not torch.equal(before, wb.model[0].weight))
    assert moved == [True, False, False, True, True]
    assert watcher.steered == [(2, 'wb.freeze("0")'), (4, 'wb.unfreeze("0")')]


def test_edits_that_are_unsafe_in_mid_loop_are_refused_with_the_reason(wb):
    wb.prune("1", amount=0.5)
    optimizer = optim.SGD(wb.model.parameters(), 0.1)
    prune, header, rates = Shown(PrunePanel(wb)), Shown(Header(wb)), Shown(RatesPanel(wb))
    watcher = wb.watch(optimizer)
    with cell():
        steer(watcher)
        step(wb, optimizer)
        for shown, button, reason in [
            (prune, "Apply", "'prune'"),
            (header, "Undo", "'prune'"),
            (rates, "Apply", "not att"),
        ]:
            shown.click(button)
            steer(watcher)
            assert reason in shown.error
        wb.prune("0", amount=0.5)  # the loop's own code may
    assert (len(wb.recipe), watcher.steered) == (2, [])


def test_pause_holds_the_loop_until_resume_or_an_interrupt(wb):
    optimizer, shown = optim.SGD(wb.param_groups()), Shown(TrainPanel(wb))
    watcher = wb.watch(optimizer)

    async def loop():
        while True:
            step(wb, optimizer)
            await watcher.steer()

    async def until(condition):
        while not condition():
            await asyncio.sleep(0.001)

    async def pause():
        await until(lambda: any(block["label"] == "Pause" for block in shown.blocks("button")))
        shown.click("Pause")
        await until(lambda: "Paused after step" in shown.text)
        return watcher.steps

    async def user():
        running = asyncio.create_task(loop())
        held = await pause()
        await asyncio.sleep(0.1)
        assert watcher.steps == held
        shown.click("Resume")
        await until(lambda: watcher.steps > held)
        assert watcher.steered == [(held + 1, "# Paused"), (held + 1, "# Resumed")]
        await pause()
        running.cancel()  # as a kernel interrupts a cell that awaits
        await asyncio.wait([running])

    with cell():
        asyncio.run(asyncio.wait_for(user(), 60))
    assert "Paused after" not in shown.text
    asyncio.run(asyncio.wait_for(watcher.steer(), 60))


def test_with_no_steer_line_the_controls_are_disabled_and_show_it(wb):
    optimizer, panels = (
        optim.SGD(wb.param_groups()),
        [Shown(each(wb)) for each in (TrainPanel, FreezePanel, RatesPanel)],
    )

    def is_locked(shown):
        controls = [block.get("disabled") for block in shown.blocks("button") + shown.blocks("editable")]
        has_line = "await watcher.steer()" in [block["text"] for block in shown.blocks("code")]
        assert all(controls) == has_line
        return has_line

    watcher = wb.watch(optimizer)
    with cell():
        steer(watcher)
        step(wb, optimizer)
        assert not any(map(is_locked, panels))
    with cell():
        assert not any(map(is_locked, panels))
        step(wb, optimizer)
        assert all(map(is_locked, panels))
    assert not any(map(is_locked, panels))


@pytest.mark.parametrize("rates_set", [True, False])
@pytest.mark.parametrize("planned", [True, False])
def test_the_tables_edit_the_optimizer_in_the_charts(wb, planned, rates_set):
    if rates_set:
        wb.set_rates(0.1)
    shown = Shown(TrainPanel(wb))
    wb.attach(old := optim.SGD(wb.param_groups()))
    wb.watch(old)
    rates = [group["lr"] for group in old.param_groups]
    wb.watch(new := optim.SGD(wb.param_groups()) if planned else optim.SGD(wb.model.parameters(), 0.3))
    assert planned or step(wb, new) == pytest.approx(0.3)
    type_in(shown, "Rate of no_decay" if planned else "Rate of group 0", 0.5)
    assert step(wb, new) == pytest.approx(0.5)
    wb.set_rates(0.7)
    assert [group["lr"] for group in old.param_groups] == rates
    assert not planned or new.param_groups[0]["lr"] == 0.7


@pytest.mark.parametrize("slow_turn", [0, 3])
def test_one_slow_turn_does_not_stall_what_is_paced(slow_turn, monkeypatch):
    clock = type("Clock", (), {"now": 0.0, "perf_counter": lambda self: self.now})()
    monkeypatch.setattr(pacing, "time", clock)

    def rests(costs):
        pacer = pacing.Pacer(0.01)
        for cost in costs:
            pacer.spent(cost)
            started = clock.now
            while not pacer.is_due:
                clock.now += 0.01
            yield clock.now - started

    assert max(rests(0.5 if turn == slow_turn else 0.002 for turn in range(8))) < 3.1
    assert list(rests([0.1] * 3))[1:] == pytest.approx([10, 10], abs=0.1)  # work that is always slow keeps its share


def test_a_rate_typed_under_rates_is_the_base_of_the_next_step(wb):
    wb.group("1", name="head", lr=0.1, weight_decay=0)
    optimizer = optim.SGD(wb.param_groups())
    scheduler, shown = optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.5**n), Shown(RatesPanel(wb))
    watcher = wb.watch(optimizer)
    with cell():
        step(wb, optimizer)
        scheduler.step()
        steer(watcher)
        type_in(shown, "Rate of head", 0.4)
        steer(watcher)
        assert step(wb, optimizer) == pytest.approx(0.2)
    assert [each.step for each in watcher.steered] == [2]


def test_with_two_optimizers_a_cell_changes_one_group_of_one(wb):
    wb.model.insert(1, nn.Linear(4, 4))
    wb.set_rates(0.1, weight_decay=0.01)
    optimizers = [
        optim.Muon(wb.param_groups("kind:hidden_matrix")),
        optim.AdamW(wb.param_groups(exclude="kind:hidden_matrix")),
    ]
    shown = Shown(TrainPanel(wb))
    wb.watch(optimizers)
    type_in(shown, "Rate of decay in Muon", 0.02)
    assert shown.error is None
    wb.freeze("2.bias")
    rates = [{group["lr"] for group in each.param_groups if group["params"]} for each in optimizers]
    assert rates == [{0.02}, {0.1}]
