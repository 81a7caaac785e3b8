from playwright.sync_api import expect

SETUP = """
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))
inputs = torch.randn(32, 8)
wanted = model(inputs).detach()
for name in ("a", "b"):
    torch.save({k: v + 0.1 * torch.randn_like(v) for k, v in model.state_dict().items()}, f"merge-{name}.pt")
def error(model): return float((model(inputs) - wanted).square().mean())
wb = workbench.Workbench(model, inputs)
wb.set_metric(error, higher_is_better=False)
wb
"""


def test_sources_are_compared_and_a_point_of_the_curve_is_applied_by_mouse_and_by_keyboard(lab):
    lab.show(SETUP)
    lab.open_tab("Merge")
    lab.field("Source").fill("merge-*.pt")
    lab.click("Add")
    lab.panel.get_by_role("tab", name="Layers").click()
    lab.click("Compare the sources")
    expect(lab.panel.locator(".wb-heat tbody tr")).to_have_count(3)
    lab.panel.get_by_role("tab", name="Curve").click()
    lab.click("Measure the curve")
    points = lab.panel.locator("circle[role=button]")
    points.nth(5).click()
    expect(lab.code_line).to_contain_text("weights=[0.5, 0.5]")
    expect(points.nth(5)).to_have_attribute("r", "6")
    points.nth(8).press("Enter")
    expect(lab.code_line).to_contain_text("weights=[0.2, 0.8]")
    expect(lab.message).to_contain_text(f"the error is {lab.value('error(model)'):.4g}")
    expect(points.nth(8)).to_have_attribute("r", "6")
    expect(points.nth(8)).to_be_focused()
    assert lab.value("len(wb.recipe.steps)") == 1
