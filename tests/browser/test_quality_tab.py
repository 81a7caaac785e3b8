from playwright.sync_api import expect

SETUP = """
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))
wb = workbench.Workbench(model, torch.randn(4, 8))
wb.calibrate([torch.randn(256, 8)])
wb
"""


def test_a_cell_of_the_heat_map_and_a_point_of_the_curve_are_picked_with_the_mouse(lab):
    lab.show(SETUP)
    lab.open_tab("Sensitivity")
    lab.click("Scan")
    lab.panel.get_by_role("button", name="2, 75%").click()
    expect(lab.panel).to_contain_text("Slims 1 group")
    lab.click("Apply")
    assert lab.value("[model[0].out_features, model[2].out_features]") == [32, 8]
    expect(lab.header).to_contain_text(f"{lab.value('wb.drift()'):.1%}")

    lab.open_tab("Shrink")
    lab.click("Measure the curve")
    lab.panel.locator("circle").last.click()
    expect(lab.field("Keep")).to_have_value("0.35")
    lab.click("Apply")
    expect(lab.code_line).to_contain_text("wb.shrink(keep_flops=0.35")
