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


def test_down_and_enter_from_the_filter_pick_the_first_match(lab):
    lab.show(SHOW)
    lab.pick("stem")
    search = lab.screen.get_by_label("Filter")
    search.fill("conv2")
    for key in ("ArrowDown", "Enter"):
        lab.page.keyboard.press(key)
    lab.expect_value("wb.selection.roots", ["blocks.0.conv2"])


def test_enter_in_the_filter_never_clears_the_pick(lab, tmp_path):
    lab.show(SHOW)
    lab.pick("fc")
    search = lab.screen.get_by_label("Filter")
    for typo, said in (("cnov", "Nothing matches."), ("kind:nrom", "Nothing matches."), ("", "")):
        search.fill(typo)
        search.press("Enter")
        expect(lab.screen.locator(".wb-canvas")).to_have_attribute("data-empty", said)
        expect(lab.screen.locator(".wb-tree").get_by_role("status")).to_contain_text("1 picked")
    lab.expect_value("wb.selection.roots", ["fc"])

    go = tmp_path / "go"
    lab.start(f"import os, time\nwhile not os.path.exists({str(go)!r}): time.sleep(0.02)", cell=1)
    expect(lab.screen.locator(".wb-tree.wb-busy")).to_be_visible()
    search.fill("kind:norm")
    search.press("Enter")
    expect(lab.screen.locator(".wb-canvas")).to_have_attribute("data-empty", "Waiting for Python…")
    expect(lab.screen.locator(".wb-tree").get_by_role("status")).to_contain_text("1 picked")
    go.touch()
    lab.finish(cell=1)
    lab.expect_value("wb.selection == wb.select('kind:norm')", True)


def test_the_filter_matches_as_select_does(lab):
    lab.show(SHOW.replace("convnet()", "convnet(depth=11)"))
    search = lab.screen.get_by_label("Filter")
    for query in ("blocks.[01].*v1", "blocks.[!0].bn.*", "blocks.1", r"re:blocks\.1.\.conv"):
        search.fill(query)
        search.press("Enter")
        lab.expect_value("wb.selection.roots", lab.value(f"wb.select({query!r}).roots"))


def fed_by(lab, name, *sources):
    expect(lab.row(name)).to_have_attribute("aria-description", f"From {', '.join(sources)}")


def test_the_flow_folds_picks_and_filters(lab):
    lab.show(SHOW.replace(", images()", ""))
    lab.click("Flow", within=lab.screen)
    expect(lab.screen.locator(".wb-note")).to_contain_text("wb.set_inputs(")
    lab.run("wb.set_inputs(images())")
    fed_by(lab, "blocks.0.add()", "stem.2", "blocks.0.conv2")
    fed_by(lab, "blocks.1", "blocks.0.add()")
    lab.pick("blocks.0.conv1")
    lab.pick("blocks.0.add()")  # no layer, so the pick stays
    lab.pick("fc", modifiers=["Control"])
    lab.expect_value("wb.selection.roots", ["blocks.0.conv1", "fc"])

    lab.click("Fold repeats", within=lab.screen)
    fed_by(lab, "mean()", "blocks.0.add()")
    lab.pick("blocks.0.bn")
    lab.expect_value("wb.selection.roots", ["blocks.0.bn", "blocks.1.bn", "blocks.2.bn"])
    search = lab.screen.get_by_label("Filter")
    search.fill("kind:conv")
    fed_by(lab, "blocks.2.conv1", "blocks.1.conv2")
    search.fill("")
    lab.run("wb.remove('blocks.2'); wb.selection = 'stem.1'")
    expect(lab.row("blocks.0")).to_contain_text("×2")
    lab.click("Tree", within=lab.screen)
    expect(lab.row("stem.1")).to_have_attribute("aria-checked", "true")


def test_bars_sort_and_say_when_they_are_old(lab):
    lab.show("from tests.models import *\nwb = workbench.Workbench(mlp(), rows())\nwb")
    names = lab.screen.locator('[role="treeitem"] .wb-name')
    lab.click("Sort by Params", within=lab.screen)
    expect(names).to_have_text(["2", "0", "4"])
    lab.pick("2")
    lab.pick("0", modifiers=["Shift"])
    lab.expect_value("wb.selection.roots", ["0", "2"])
    lab.screen.get_by_role("button", name="Sorted by Params").press("Enter")
    expect(names).to_have_text(["4", "0", "2"])

    lab.screen.get_by_label("Show", exact=True).select_option("time")
    expect(names).to_have_count(5)
    lab.run("wb.prune(amount=0.5)")
    expect(lab.screen.locator(".wb-head")).to_contain_text("Time (old)")
    lab.click("Measure again", within=lab.screen)
    expect(lab.screen.locator(".wb-note")).to_contain_text("One forward pass takes")
    expect(lab.screen.locator(".wb-old")).to_have_count(0)


def test_a_large_model_can_be_picked_from_before_all_its_rows_have_come(lab, tmp_path):
    go = tmp_path / "go"
    blocks = "nn.Sequential(*(nn.Sequential(*(nn.ReLU() for _ in range(200))) for _ in range(30)))"
    wait = f"import os, time\nwhile not os.path.exists({str(go)!r}): time.sleep(0.02)"
    lab.start(f"wb = workbench.Workbench({blocks})\ndisplay(wb)\n{wait}")
    lab.pick("2")
    lab.page.keyboard.press("ArrowRight")
    expect(lab.row("2")).to_have_attribute("aria-expanded", "true")
    expect(lab.row("2.0")).to_have_count(0)
    go.touch()
    lab.finish()
    expect(lab.row("2.0")).to_have_attribute("aria-checked", "true")
    lab.expect_value("wb.selection.roots", ["2"])
