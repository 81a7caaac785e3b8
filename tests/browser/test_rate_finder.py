import pytest
from playwright.sync_api import expect

MODEL = """
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2))
batches = [(x, (x.sum(1) > 0).long()) for x in torch.randn(20, 64, 8)]
wb = workbench.Workbench(model, batches[0][0])
wb.set_rates(1e-4, layer_decay=0.5)
wb
"""
FIND = "found = wb.find_rate(batches, loss=lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1]))"
RATES = "sorted({group['lr'] for group in wb.param_groups()})"


def test_a_click_on_the_curve_or_the_keyboard_sets_the_rate_and_keeps_the_ratios(lab):
    lab.show(MODEL)
    lab.open_tab("Rates")
    expect(lab.panel).to_contain_text("wb.find_rate(")
    lab.run(FIND)
    curve = lab.panel.locator(".wb-rate-curve svg")
    tick = curve.locator("text").get_by_text("1e-3", exact=True)
    tick.hover()
    box = tick.bounding_box()
    lab.page.mouse.click(box["x"] + box["width"] / 2, box["y"] - 40)
    expect(lab.code_line).to_contain_text("wb.scale_rates(")
    low, middle, clicked = lab.value(RATES)
    assert clicked == pytest.approx(1e-3, rel=0.15)
    assert (low, middle) == (clicked / 4, clicked / 2)

    curve.press("PageUp")
    curve.press("Enter")
    lab.expect_value(f"round({RATES}[-1] / {clicked}, 6)", 10)
    lab.run("wb.undo(); wb.undo()")
    assert lab.value(RATES) == [2.5e-5, 5e-5, 1e-4]
