from playwright.sync_api import expect

SETUP = """
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 4))
wb = workbench.Workbench(model, torch.randn(8, 32))
wb
"""


def test_the_keyboard_changes_a_layers_bits_and_its_grid_is_drawn(lab):
    lab.show(SETUP)
    lab.open_tab("Quantize")
    lab.panel.locator('[aria-label^="2, 3:"]').press("Enter")
    expect(lab.panel).to_contain_text("2 goes onto these 8 codes")
    assert lab.panel.locator(".wb-levels").get_attribute("d").count("M") == 8
    lab.click("Apply")
    expect(lab.code_line).to_contain_text("wb.quantize(bits=")
    assert lab.value("wb.layers()['bits'][['0', '2']].tolist()") == [4, 3]
