from playwright.sync_api import expect

SETUP = """
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 4))
batches = list(torch.randn(40, 32, 8))
wb = workbench.Workbench(model, batches[0])
wb.slim(amount=0.75)
wb.calibrate(batches)
wb
"""


def test_the_loss_is_drawn_after_a_click_and_live_in_a_cell_which_an_interrupt_rolls_back(lab):
    lab.show(SETUP)
    lab.open_tab("Distill")
    lab.fill("Train for", "60")
    lab.click("Distill")
    expect(lab.code_line).to_contain_text("wb.distill(steps=60)")
    expect(lab.panel.locator("figcaption")).to_contain_text("at step 60.")
    weights = lab.value("model[0].weight.tolist()")

    # After a cell that fails, the kernel would abort the next request.
    lab.start("try: wb.distill(batches, steps=10**7)\nexcept KeyboardInterrupt: print('stopped')", cell=1)
    for chart in (lab.page.locator(".wb-loss-curve"), lab.panel.locator("figcaption")):
        expect(chart).to_contain_text("at the start")
        expect(chart).not_to_have_text(chart.text_content())
    lab.command("notebook:interrupt-kernel")
    assert "stopped" in lab.finish(cell=1)
    expect(lab.panel).to_contain_text("The last run.")
    assert lab.value("model[0].weight.tolist()") == weights
