from playwright.sync_api import expect


def test_a_pick_lights_coupled_layers_and_the_slider_previews_the_cut(lab):
    lab.show("""model = nn.Sequential(nn.Linear(4, 40), nn.ReLU(), nn.Linear(40, 8), nn.Tanh(), nn.Linear(8, 2))
wb = workbench.Workbench(model, torch.randn(2, 4))
wb""")
    lab.pick("0")
    expect(lab.row("2")).to_have_attribute("data-lit", "whole")
    assert lab.row("4").get_attribute("data-lit") is None
    lab.open_tab("Slim")
    lab.panel.get_by_role("slider").fill("0.5")
    expect(lab.panel).to_contain_text("40 → 20")
    lab.click("Apply")
    expect(lab.message).to_contain_text("Latency")
    assert lab.value("model[2].in_features") == 20
