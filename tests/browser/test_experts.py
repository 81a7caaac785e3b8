from playwright.sync_api import expect

SETUP = """
class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(8, 8), nn.ModuleList(nn.Linear(8, 8) for _ in range(8))

    def forward(self, x):
        weights, chosen = self.gate(x).topk(2)
        outputs = torch.stack([expert(x) for expert in self.experts], 1)
        return x + (outputs[torch.arange(len(x))[:, None], chosen] * weights.softmax(-1)[..., None]).sum(1)

torch.manual_seed(0)
model = nn.Sequential(Mixture(), Mixture())
model[1].gate.bias.data[[2, 5]] = -50
wb = workbench.Workbench(model, torch.randn(4, 8))
wb.calibrate([torch.randn(256, 8)])
wb
"""


def test_idle_experts_are_marked_and_a_click_adds_one(lab):
    lab.show(SETUP)
    lab.open_tab("Experts")
    lab.click("Measure routing")
    expect(lab.panel.get_by_role("button", name="1, 5: 0%")).to_have_attribute("aria-pressed", "true")
    lab.panel.get_by_role("button", name="1, 0: ").click()
    expect(lab.panel).to_contain_text("Removes 5 of 16 experts")
    lab.click("Apply")
    expect(lab.code_line).to_contain_text('"1": [0, 2, 5]')
    assert lab.value("[len(block.experts) for block in model]") == [6, 5]
