"""A click acts on what was on screen when it was made, however late the kernel gets to it."""

import contextlib
import uuid

import pytest
from playwright.sync_api import expect

SHOW = "from tests.models import *\nwb = workbench.Workbench(convnet(), images())\nwb"


@contextlib.contextmanager
def busy_kernel(lab):
    signal = lab.server.folder / uuid.uuid4().hex
    lab.start(f"import os, time\nwhile not os.path.exists({signal.name!r}):\n    time.sleep(0.02)", cell=1)
    expect(lab.panel).to_contain_class("wb-busy")
    try:
        yield
    finally:
        signal.touch()
        lab.finish(cell=1)


@contextlib.contextmanager
def slow_connection(lab):
    """Nothing reaches the kernel until the end of the block, and then a message at a time."""
    lab.page.evaluate(
        """() => {
            const [send, held] = [WebSocket.prototype.send, []];
            WebSocket.prototype.send = function (data) { held.push([this, data]) };
            window.releaseMessages = async () => {
                while (held.length) {
                    send.call(...held.shift());
                    await new Promise((resolve) => setTimeout(resolve, 30));
                }
                WebSocket.prototype.send = send;
            };
        }"""
    )
    try:
        yield
    finally:
        lab.page.evaluate("releaseMessages()")


late = pytest.mark.parametrize("delay", [busy_kernel, slow_connection])


def press(lab, label, within=None):
    (within or lab.panel).get_by_role("button", name=label, exact=True).click()


def expect_steps(lab, *code):
    expect(lab.page.locator('.wb[aria-busy="true"]')).to_have_count(0)
    assert lab.value("[step.code for step in wb.recipe]") == list(code)


@late
def test_each_click_keeps_its_own_pick_and_amount(lab, delay):
    lab.show(SHOW)
    lab.open_tab("Prune")
    with delay(lab):
        lab.pick("blocks")
        lab.pick("stem")
        lab.field("Amount").fill("0.6")
        lab.field("Amount").fill("0.8")
        press(lab, "Apply")
        press(lab, "Apply")
        expect(lab.panel).to_contain_text("Apply is already under way.")
        lab.pick("fc")
        lab.field("Amount").fill("0.3")
        press(lab, "Apply")
        lab.pick("blocks")
        lab.field("Amount").fill("0.1")
    expect_steps(lab, 'wb.prune("stem", amount=0.8)', 'wb.prune("fc", amount=0.3)')
    lab.expect_value("wb.selection.roots", ["blocks"])
    expect(lab.row("blocks")).to_have_attribute("aria-checked", "true")
    expect(lab.field("Amount")).to_have_value("0.1")


@late
def test_two_edits_in_the_table_of_rates_are_both_made(lab, delay):
    lab.show(SHOW)
    lab.run("wb.group('stem', name='early', lr=0.1); wb.group('fc', name='late', lr=0.1)")
    lab.open_tab("Rates")
    with delay(lab):
        lab.fill("Rate of early", "0.25")
        lab.fill("Rate of late", "0.5")
        expect(lab.field("Rate of early")).to_have_value("0.25")
    lab.expect_value(
        "[g['lr'] for name in ('early', 'late') for g in wb.param_groups() if g['name'] == name]", [0.25, 0.5]
    )


@late
def test_clicks_on_a_heat_map_add_up(lab, delay):
    lab.show(
        "wb = workbench.Workbench(nn.Sequential(*(nn.Linear(8, 8) for _ in range(7))), torch.randn(4, 8))\n"
        "wb.calibrate([torch.randn(4, 8)]); wb.sensitivity(by='layer')\n"
        "panel = workbench.widgets.SensitivityPanel(wb)\n"
        "workbench.widgets.screen.Frame('wb-screen', workbench.widgets.screen.Frame('wb-holder', panel))"
    )
    rows = lab.panel.locator(".wb-heat tbody tr")
    rows.first.wait_for()
    with delay(lab):
        for row in range(6):
            rows.nth(row).get_by_role("button").nth(row % 2).click()
    expect(lab.panel.locator('.wb-heat [aria-pressed="true"]')).to_have_count(6)
    amounts = lab.value("list(panel.amounts.values())")
    assert amounts == amounts[:2] * 3
    assert amounts[0] < amounts[1]


def test_a_click_that_fails_among_others_is_not_hidden_by_them(lab):
    lab.show(SHOW)
    lab.open_tab("Replace")
    with busy_kernel(lab):
        lab.fill("Classes", "0")
        press(lab, "Replace head")
        lab.fill("Classes", "3")
        press(lab, "Replace head")
        lab.pick("stem")
    lab.expect_value("[len(wb.recipe), wb.model.fc.out_features]", [1, 3])
    lab.expect_value("wb.selection.roots", ["stem"])
    expect(lab.message).to_contain_text("Replace head: ")
    expect(lab.message).to_have_attribute("data-tone", "error")


def test_the_focus_stays_in_the_panel_when_its_button_goes(lab):
    lab.show(SHOW)
    lab.run("wb.freeze()")
    lab.open_tab("History")
    lab.click("Go here")
    expect(lab.panel.get_by_role("cell", name="now")).to_be_focused()
    lab.click("Check the model")
    press(lab, "Dismiss")
    expect(lab.panel.get_by_role("button", name="Check the model")).to_be_focused()


def test_saving_and_running_keys_reach_the_notebook_and_others_do_not(lab):
    lab.show("runs = globals().get('runs', 0) + 1\n" + SHOW)
    lab.open_tab("Replace")
    runs, notebook = lab.value("runs"), "jupyterapp.shell.currentWidget"
    lab.panel.get_by_role("button", name="Replace head").press("a")  # which would add a cell
    assert lab.page.evaluate(f"[{notebook}.context.model.dirty, {notebook}.content.widgets.length]") == [True, 3]
    lab.field("Classes").press("Control+s")
    lab.page.wait_for_function(f"!{notebook}.context.model.dirty")
    expect(lab.field("Classes")).to_be_focused()
    lab.field("Classes").press("Shift+Enter")
    lab.expect_value("runs", runs + 1)


def test_an_interrupt_of_the_metric_after_apply_says_that_the_edit_stands(lab):
    lab.show(SHOW)
    stalled = lab.server.folder / uuid.uuid4().hex
    lab.run(
        "import pathlib, time\nwidth = wb.model.blocks[0].conv1.out_channels\n"
        "def score(model):\n    while model.blocks[0].conv1.out_channels < width:\n"
        f"        pathlib.Path({stalled.name!r}).touch(); time.sleep(0.02)\n    return 1.0\nwb.set_metric(score)"
    )
    lab.open_tab("Slim")
    press(lab, "Apply")
    lab.wait_until(stalled.exists)
    lab.command("notebook:interrupt-kernel")
    expect(lab.message).to_contain_text("so this stands: wb.slim(")
    expect(lab.header).to_contain_text("not measured")
    assert lab.value("[step.edit for step in wb.recipe]") == ["slim"]


def test_a_preview_is_marked_while_it_is_behind_and_a_waiting_click_keeps_its_message(lab):
    lab.show(SHOW)
    lab.open_tab("Prune")
    note = lab.panel.locator(".wb-behind")
    with busy_kernel(lab):
        lab.field("Amount").fill("0.6")
        expect(note).to_be_hidden()
        lab.pick("stem")
        expect(note).to_be_visible()
        press(lab, "Apply")
        lab.pick("fc")
    expect(lab.panel).to_contain_text("fc: 1 tensor")
    expect(note).to_be_hidden()
    expect(lab.message).to_contain_text("Pruned 1 tensor")
    lab.field("Amount").fill("0.37")
    expect(lab.panel).to_contain_text("by a dry run (37")
