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
    finally:
        (lab.server.folder / "stop-training").touch()
        lab.finish(cell=1)
    assert lab.value("step") < 5999
