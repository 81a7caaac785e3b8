from playwright.sync_api import expect


def test_a_checkpoint_is_explored_compared_and_loaded(lab):
    lab.show("""net = lambda classes: nn.Sequential(nn.Linear(4, 6), nn.Linear(6, classes))
saved = net(9)
saved[0].weight.data[:3] = 0
torch.save({"model": saved.state_dict(), "note": "<b>text</b>"}, "saved.pth")
workbench.open_checkpoint("saved.pth")""")
    expect(lab.row("0")).to_contain_text("40%")
    lab.pick("0")
    expect(lab.panel).to_contain_text("0: 2 tensors")
    lab.panel.get_by_role("tab", name="Extras").click()
    expect(lab.panel).to_contain_text("<b>text</b>")

    lab.show('wb = workbench.Workbench(net(2))\nworkbench.diff("saved.pth", wb.model)')
    expect(lab.row("1")).to_contain_text("reshaped")

    lab.show("wb")
    lab.open_tab("Load")
    lab.fill("From", "saved.pth")
    expect(lab.panel).to_contain_text("head has 9 classes")
    lab.click("Load")
    expect(lab.code_line).to_have_text('wb.load("saved.pth")')
    assert lab.value("torch.equal(wb.model[0].weight, saved[0].weight)")


def test_folded_blocks_of_a_diff_show_their_mean_change(lab):
    lab.show("""before = {f"blocks.{index}.fc.weight": torch.randn(8, 8) for index in range(4)}
after = {name: tensor * factor for (name, tensor), factor in zip(before.items(), (1.001, 1.0014, 1.002, 1.0024))}
workbench.diff(before, after)""")
    lab.click("Fold repeats", within=lab.screen)
    expect(lab.page.get_by_text("~0.17%").first).to_be_visible()
