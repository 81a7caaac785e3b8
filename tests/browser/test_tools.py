from playwright.sync_api import expect

CNN = """from tests.calibrated_models import calibrated, cnn
wb = calibrated(*cnn())
wb"""


def test_a_newcomer_sees_the_everyday_tools_and_opens_each_with_one_click(lab):
    lab.show(CNN)
    expect(lab.panel.locator("svg")).not_to_have_count(0)
    groups = lab.screen.get_by_role("tablist", name="Groups of tools")
    assert groups.get_by_role("tab").count() == 6
    for title in ("Freeze", "Replace", "Prune", "Rates"):
        groups.get_by_text(title, exact=True).click()
        lab.wait_for_tool(title)
        expect(lab.screen.get_by_role("tab", name=title, selected=True)).to_be_visible()
    groups.get_by_role("tab", name="Edit").press("Enter")
    expect(lab.screen.get_by_role("tabpanel", name="Prune")).to_be_visible()  # a group remembers its tool


def test_the_screen_fills_the_window_until_escape_and_saves(lab):
    lab.show(CNN)
    before = lab.screen.bounding_box()
    lab.header.get_by_role("button", name="Fill the window").press("Enter")
    assert lab.screen.bounding_box() == {"x": 0, "y": 0, **lab.page.viewport_size}
    lab.pick("3")
    lab.panel.locator(".wb-heading").first.click()
    lab.page.keyboard.type("dd")
    lab.click("Save", within=lab.header)
    lab.header.get_by_label("Folder").fill("")
    lab.click("Write", within=lab.header)
    expect(lab.header.get_by_role("alert")).to_contain_text("The path is empty")
    lab.header.get_by_label("Folder").fill("from_the_header")
    lab.click("Write", within=lab.header)
    expect(lab.code_line).to_have_text('wb.save("from_the_header")')
    assert (lab.server.folder / "from_the_header/model.safetensors").exists()
    lab.pick("0")
    assert lab.screen.bounding_box()["x"] == 0
    lab.page.keyboard.press("Escape")
    assert lab.screen.bounding_box()["width"] == before["width"]
    expect(lab.header.get_by_role("button", name="Fill the window")).to_be_focused()
    assert (lab.value("wb.selection.roots"), lab.page.locator(".jp-Cell").count()) == (["0"], 3)


def test_slim_and_shrink_do_what_they_show(lab):
    lab.show(CNN)
    lab.open_tab("Slim")
    lab.field("Amount").fill("0")
    lab.click("Apply")
    expect(lab.message).to_contain_text("Nothing changed")
    assert lab.value("len(wb.recipe)") == 0
    lab.field("Scope").select_option(label="global")
    lab.field("Amount").fill("0.5")
    rows = lab.panel.get_by_role("listitem").filter(has_text="→")
    expect(rows.first).not_to_contain_text("16 → 8")
    widths = [int(text.rpartition("→")[2]) for text in rows.all_inner_texts()]
    lab.click("Apply")
    assert lab.value("[len(wb.model[n].weight) for n in (0, 3, 6)]")[: len(widths)] == widths

    lab.open_tab("Shrink")
    expect(lab.field("Inexact cuts too")).to_be_visible()
    lab.click("Measure the curve")
    points = lab.panel.locator('circle[role="button"]')
    expect(points).not_to_have_count(0)
    lab.pick("0")
    expect(lab.panel).to_contain_text("Out of date: the pick has changed")
    expect(points).to_have_count(0)


def test_long_names_of_bars_are_whole_in_a_narrow_pane(lab):
    lab.show("""layer = nn.Linear(4, 4)
for name in reversed("bert.encoder.layer.11.attention.self.and.deeper.still.value".split(".")):
    layer = nn.ModuleDict({name: layer})
workbench.Workbench(layer)""")
    lab.open_tab("Prune")
    for width in (780, 710, 600):
        lab.screen.evaluate("(screen, width) => screen.style.width = `${width}px`", width)
        name = lab.panel.locator(".wb-bars .wb-name").first
        name.scroll_into_view_if_needed()
        assert name.evaluate("at => at.scrollWidth <= at.clientWidth && at.offsetHeight <= at.parentNode.offsetHeight")
        assert lab.screen.locator(".wb-groups").evaluate(
            "at => at.offsetHeight < 50 && at.scrollWidth <= at.clientWidth"
        )


def test_small_slips_are_caught_and_forms_keep_their_own_values(lab):
    lab.show(
        "torch.save(nn.ModuleDict({'old': nn.Linear(4, 4), 'head': nn.Linear(4, 2)}).state_dict(), 'renamed.pth')\n"
        "from collections import OrderedDict\n"
        "layers = OrderedDict(new=nn.Linear(4, 4), act=nn.ReLU(), head=nn.Linear(4, 2))\n"
        "wb = workbench.Workbench(nn.Sequential(layers), torch.randn(1, 3, 4))\nwb"
    )
    lab.pick("act")
    lab.open_tab("Freeze")
    expect(lab.panel.get_by_role("button", name="Train only this")).to_be_disabled()

    lab.pick("new")
    lab.open_tab("Rebuild")
    lab.field("Tool").select_option(label="Duplicate a block")
    lab.field("Share parameters").check()
    lab.field("Tool").select_option(label="Assemble a new model")
    lab.click("Add picked layers")
    expect(lab.field("Share parameters with this model")).not_to_be_checked()
    lab.field("Tool").select_option(label="LoRA")
    lab.fill("Alpha", "0")
    lab.click("Add LoRA")
    expect(lab.message).to_contain_text("could never train")
    lab.field("Tool").select_option(label="Insert a layer")
    lab.field("Layer").select_option(label="Upsample")
    expect(lab.field("Arguments")).to_have_value("scale_factor=2")

    lab.open_tab("Load")
    lab.fill("From", "renamed.pth")
    lab.panel.get_by_text("Change the plan").click()
    lab.fill("Rename", "old")
    lab.fill("to", "new")
    lab.field("Match").select_option(label="by name and my rules only")
    lab.click("Add rule")
    lab.click("Leave out picked")
    lab.click("Remove", within=lab.panel.get_by_role("row").filter(has_text="Drop 'old'"))
    expect(lab.panel.get_by_role("row").filter(has_text="loaded from old")).to_be_visible()
    assert lab.value("len(wb.recipe)") == 0
