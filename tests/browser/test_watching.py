import pytest
from playwright.sync_api import expect

MODEL = """
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))
wb = workbench.Workbench(model, torch.randn(4, 8))
wb
"""
TRAINING = """
import pathlib, time
optimizer = torch.optim.SGD(wb.param_groups())
wb.watch(optimizer)
for step in range(6000):
    if pathlib.Path("stop-training").exists():
        break
    optimizer.zero_grad()
    model(torch.randn(4, 8)).square().sum().backward()
    optimizer.step()
    time.sleep(0.01)
"""


# As after "Run All", when the browser's messages wait behind the training cell.
UNANNOUNCED = "import gc\nfor each in gc.get_objects():\n    if type(each).__name__ == 'Header': each.watched = False"


@pytest.mark.parametrize("first", ["", UNANNOUNCED], ids=["announced", "unannounced"])
def test_the_train_tab_opens_and_moves_while_the_cell_is_still_running(lab, first):
    (lab.server.folder / "stop-training").unlink(missing_ok=True)
    lab.show(MODEL)
    lab.start(first + TRAINING, cell=1)
    try:
        expect(lab.panel).to_contain_text("Update / weight")
        expect(lab.header).to_contain_text("step")
        step = lab.panel.locator(".wb-facts dd").first
        expect(step).not_to_have_text(step.inner_text())
        expect(lab.panel).to_contain_text("await watcher.steer()")
        expect(lab.field("Rate of decay")).to_be_disabled()
    finally:
        (lab.server.folder / "stop-training").touch()
        lab.finish(cell=1)
    assert lab.value("step") < 5999
    expect(lab.field("Rate of decay")).to_be_enabled()


STEERED = """
import pathlib, time
wb.group("2", name="head", lr=1e-3, weight_decay=0)
optimizer = torch.optim.SGD(wb.param_groups())
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 / (1 + n / 1000))
watcher, used, trained = wb.watch(optimizer), [], []
for step in range(20000):
    optimizer.zero_grad()
    model(torch.randn(4, 8)).square().mean().backward()
    used.append(next(group["lr"] for group in optimizer.param_groups if group["name"] == "head"))
    trained.append(model[0].weight.grad is not None)
    optimizer.step()
    scheduler.step()
    time.sleep(0.01)
    await watcher.steer()
"""


def test_a_running_loop_takes_a_rate_a_freeze_and_a_pause_and_can_be_interrupted(lab):
    lab.show(MODEL)
    lab.start(STEERED, cell=1)
    try:
        expect(lab.panel).to_contain_text("Update / weight")
        lab.fill("Rate of head", "0.02")
        expect(lab.panel).to_contain_text("Steered in mid-run")
        expect(lab.panel.locator(".wb-mark").first).to_be_attached()
        lab.open_tab("Prune")
        lab.click("Apply")
        expect(lab.message).to_contain_text("The loop is running")
        lab.open_tab("Freeze")
        lab.pick("0")
        lab.click("Freeze")
        lab.open_tab("Train")
        lab.click("Pause")
        held = lab.panel.get_by_text("Paused after step").inner_text()
        lab.click("Resume")
        expect(lab.panel.locator(".wb-facts dd").first).not_to_have_text(held.split()[-1])
        lab.click("Pause")
        expect(lab.header).to_contain_text("paused")
    finally:
        lab.command("notebook:interrupt-kernel")
        with pytest.raises(AssertionError, match=r"CancelledError|KeyboardInterrupt"):
            lab.finish(cell=1)
    (typed, _), (frozen, code), *pauses = lab.value("watcher.steered")
    assert lab.value(f"[used[{typed - 2}] < 1e-3, used[{typed - 1}], 0.019 < used[{typed}] < 0.02]") == [
        True,
        0.02,
        True,
    ]
    assert (code, lab.value("trained.index(False) + 1")) == ('wb.freeze("0")', frozen)
    assert [code for _, code in pauses] == ["# Paused", "# Resumed", "# Paused"]
    assert lab.value("watcher.steps") == pauses[-1][0] - 1
    expect(lab.panel).not_to_contain_text("Paused after")

    lab.run("old, optimizer = optimizer, torch.optim.SGD(wb.param_groups())\nwatcher = wb.watch(optimizer)")
    lab.fill("Rate of head", "0.5")
    lab.expect_value("[max(g['lr'] for g in each.param_groups) == 0.5 for each in (old, optimizer)]", [False, True])


# The second sample is held up, as by the cycle collector or a busy machine.
HICCUP = """
from workbench.training import watching
sparsity, waits = watching._sparsity, [0, 0.5]
watching._sparsity = lambda model: time.sleep(waits.pop(0) if waits else 0) or sparsity(model)
"""


def test_after_a_half_second_hiccup_the_samples_go_on(lab):
    (lab.server.folder / "stop-training").unlink(missing_ok=True)
    lab.show(MODEL)
    lab.start(HICCUP + TRAINING, cell=1)
    try:  # each wait is shorter than the 50 s that a hundredfold rest would take
        points = lab.panel.locator(".wb-chart").first.locator("circle")
        expect(points.nth(1)).to_be_attached()
        expect(points.nth(2)).to_be_attached()
    finally:
        (lab.server.folder / "stop-training").touch()
        lab.finish(cell=1)
        lab.run("watching._sparsity = sparsity")
