from playwright.sync_api import expect

MODEL = """from workbench import Workbench
wb = Workbench(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(3, 4))
wb"""


def test_the_tool_exports_with_an_axis_that_was_clicked(lab, tmp_path):
    lab.show(MODEL)
    lab.open_tab("Hand off")
    lab.field("As").select_option(label="a torch.export program")
    lab.fill("File", str(tmp_path / "net"))
    lab.click("axis 0: 3")
    expect(lab.panel).to_contain_text('net.pt2", dynamic={"input": [0]})')
    lab.click("Write")
    expect(lab.message).to_contain_text("Checked")
    expect(lab.panel.get_by_role("button", name="Replace", exact=True)).to_be_visible()
    assert lab.value(f"len(torch.export.load({str(tmp_path / 'net.pt2')!r}).module()(torch.ones(7, 4)))") == 7
