from playwright.sync_api import expect

SHOW = "from tests.models import *\nwb = workbench.Workbench(convnet(), images())\nwb"


def test_the_mouse_picks_as_in_a_file_manager(lab):
    lab.show(SHOW)
    lab.pick("blocks.0")
    lab.pick("blocks.1", modifiers=["Shift"])
    lab.pick("fc", modifiers=["Control"])
    lab.expect_value("wb.selection.roots", ["blocks.0", "blocks.1", "fc"])
    expect(lab.row("blocks")).to_have_attribute("aria-checked", "mixed")
    lab.row("blocks").locator(".wb-box").click()
    lab.expect_value("wb.selection.roots", ["blocks", "fc"])

    lab.run("wb.selection = 'blocks.1.bn'")
    expect(lab.row("blocks.1.bn")).to_have_attribute("aria-checked", "true")
    lab.click("In every block", within=lab.screen)
    lab.expect_value("wb.selection.roots", ["blocks.0.bn", "blocks.1.bn", "blocks.2.bn"])


def test_filtering_and_folding(lab):
    lab.show(SHOW)
    search = lab.screen.get_by_label("Filter")
    search.fill("kind:norm")
    expect(lab.row("blocks.2.bn")).to_be_visible()
    expect(lab.row("fc")).to_have_count(0)
    search.fill("*.conv2")
    search.press("Enter")
    lab.expect_value("wb.selection.roots", ["blocks.0.conv2", "blocks.1.conv2", "blocks.2.conv2"])
    search.fill("")
    expect(lab.row("blocks.0.conv2")).to_be_visible()
    search.fill("re:(")
    expect(lab.screen.get_by_role("alert").first).to_contain_text("not a valid regular expression")
    search.fill("")
    lab.click("Fold repeats", within=lab.screen)
    expect(lab.row("blocks.0")).to_contain_text("×3")
    lab.pick("blocks.0")
    lab.expect_value("wb.selection.roots", ["blocks"])


def test_an_edit_with_the_keyboard_alone(lab):
    lab.show(SHOW)
    lab.screen.get_by_label("Filter").focus()
    for key in ("ArrowDown", "Home", "ArrowLeft", "ArrowDown", "Space"):
        lab.page.keyboard.press(key)
    lab.expect_value("wb.selection.roots", ["blocks"])
    lab.tab_to("Look")
    lab.page.keyboard.press("ArrowRight")
    expect(lab.panel).to_contain_text("Stop the running statistics")
    lab.tab_to("Unfreeze")
    lab.page.keyboard.press("Shift+Tab")
    lab.page.keyboard.press("Enter")
    expect(lab.code_line).to_have_text('wb.freeze("blocks")')
    assert lab.page.locator(".jp-Cell").count() == 3  # no key reached the notebook


def test_only_the_rows_in_view_exist(lab):
    lab.show("workbench.Workbench(nn.Sequential(*(nn.ReLU() for _ in range(5000))))")
    lab.pick("0")
    lab.page.keyboard.press("End")
    expect(lab.row("4999")).to_be_visible()
    assert lab.page.get_by_role("treeitem").count() < 60


def test_names_stay_text(lab):
    name = "<img src=x onerror=alert(1)>$a$"
    lab.show(f"workbench.Workbench(nn.ModuleDict({{{name!r}: nn.Linear(4, 4), 'b': nn.Linear(4, 4)}}))")
    lab.pick(name)
    lab.open_tab("Prune")
    expect(lab.panel).to_contain_text(f"{name}: 1 tensor")
    lab.click("Apply")
    expect(lab.code_line).to_contain_text(name)
    assert lab.screen.locator("img").count() == 0
