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


def test_the_counts_of_a_diff_agree_between_its_header_its_panel_and_its_rows(lab):
    lab.show("""before = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)).state_dict()
after = {f"net.{name}": tensor + ("running" in name or name == "2.bias") for name, tensor in before.items()}
workbench.diff(before, after)""")
    counts = ["1 changed", "2 statistics moved", "6 unchanged", "9 of all 9 renamed"]
    expect(lab.header).to_contain_text(" · ".join(counts))
    expect(lab.panel).to_contain_text(", ".join(counts))
    for name, word in {"net.0": "renamed", "net.1": "statistics only", "net.2": "changed"}.items():
        expect(lab.row(name).get_by_text(word, exact=True)).to_be_visible()


def test_a_long_string_of_a_checkpoint_can_be_read_to_its_end(lab):
    lab.show("""text = "\\n".join(f"option_{n}: <b>{n}</b>" for n in range(300))
workbench.open_checkpoint({"model": {"w": torch.ones(2)}, "run": {"config": text}})""")
    lab.panel.get_by_role("tab", name="Extras").click()
    lab.panel.locator("summary", has_text="run:").click()
    lab.panel.locator("summary").last.click()
    expect(lab.panel.locator("code")).to_be_visible()
    assert lab.panel.locator("code").inner_text() == lab.value("text")


def test_the_explorer_finds_the_largest_tensor_and_the_one_with_nan(lab):
    lab.show("""weights = {"a.small": torch.ones(3), "b.large": torch.ones(9, 9), "b.broken": torch.ones(2, 4)}
weights["b.broken"][1, 2] = float("nan")
workbench.open_checkpoint(weights)""")
    names = lab.screen.locator('[role="treeitem"] .wb-name')
    lab.click("Sort by Bytes", within=lab.screen)
    expect(names).to_have_text(["b.large", "b.broken", "a.small"])
    lab.click("Sort by NaN, Inf", within=lab.screen)
    expect(names.first).to_have_text("b.broken")
    names.first.click()
    lab.panel.get_by_role("button", name="Next outlier").click()
    expect(lab.panel.locator(".wb-readout b")).to_have_text("[1, 2] = nan")


def test_a_timeline_opens_a_diff_by_pointer_and_by_keyboard(lab):
    lab.show("""import pathlib
pathlib.Path("timeline").mkdir(exist_ok=True)
for step in (1, 2, 3):
    state = {"<i>a.weight": torch.ones(4) * step, "b.weight": torch.ones(4) / (3 - step)}
    torch.save({"model": state, "step": step, "loss": 1 / step}, f"timeline/{step}.pt")
workbench.timeline("timeline")""")
    expect(lab.header).to_contain_text("NaN or Inf first appears at step 3")
    page, cells = lab.page, lab.page.locator(".wb-timeline canvas")
    expect(page.locator(".wb-band").first).to_contain_text("<i>a")
    size, opened = cells.bounding_box(), page.locator(".wb-run > .wb-screen").nth(1)
    cells.click(position={"x": size["width"] / 2, "y": size["height"] / 4}, force=True)
    expect(opened.locator(".wb-header")).to_contain_text("timeline/1.pt → timeline/2.pt")
    expect(opened.locator(".wb-holder")).to_contain_text("<i>a: changed")
    for key in ("ArrowDown", "End", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".wb-timeline .wb-readout")).to_contain_text("b at step 3 4 NaN or Inf")
    expect(opened.locator(".wb-header")).to_contain_text("timeline/2.pt → timeline/3.pt")


def test_the_explorer_switches_to_the_average_and_lists_the_optimizers_state(lab):
    lab.show("""net = nn.Sequential(nn.Linear(4, 6))
adam = torch.optim.Adam(net.named_parameters())
net(torch.ones(4)).sum().backward()
adam.step()
zeros = {name: 0 * tensor for name, tensor in net.state_dict().items()}
workbench.open_checkpoint({"model": net.state_dict(), "ema": zeros, "optimizer": adam.state_dict()})""")
    lab.field("Averaged weights (EMA)").check()
    expect(lab.row("0")).to_contain_text("100%")
    expect(lab.header).to_contain_text("averaged weights under 'ema'")
    lab.panel.get_by_role("tab", name="Optimizer").click()
    expect(lab.panel.get_by_role("row").filter(has_text="0.bias")).to_contain_text("0.001")
