import pytest
from playwright.sync_api import expect

SHOW = "from tests.models import *\nwb = workbench.Workbench(convnet(), images())\nwb"


@pytest.mark.hub
def test_from_pretrained_weights_to_training_by_clicks(lab):
    lab.show(
        "import timm\nmodel = timm.create_model('resnet18.a1_in1k', pretrained=True)\n"
        "x = torch.randn(2, 3, 32, 32)\nwb = workbench.Workbench(model, x)\nwb"
    )
    lab.pick("conv1")
    lab.pick("layer1", modifiers=["Shift"])
    lab.open_tab("Freeze")
    lab.click("Freeze")
    expect(lab.row("layer1").get_by_role("img", name="frozen")).to_be_visible()

    lab.open_tab("Replace")
    lab.fill("Classes", "7")
    lab.click("Replace head")
    expect(lab.row("fc")).to_contain_text("2×7")

    lab.pick("layer4")
    lab.open_tab("Prune")
    expect(lab.panel).to_contain_text("layer4: 5 tensors")
    marked = lab.panel.locator("svg .wb-marked")
    at_half = marked.get_attribute("d")
    lab.drag("Amount", 0.8)
    assert marked.get_attribute("d") != at_half
    amount = float(lab.field("Amount").input_value())
    assert 0.7 < amount < 0.9
    assert lab.value("len(wb.recipe)") == 2
    lab.click("Apply")
    expect(lab.row("layer4")).to_contain_text(f"{amount:.0%}")
    expect(lab.code_line).to_have_text(f'wb.prune("layer4", amount={amount})')

    lab.open_tab("Rates")
    lab.field("Layer decay").fill("0.5")
    expect(lab.panel.get_by_role("row").filter(has_text="layer_8_decay")).to_contain_text("5e-4")
    lab.click("Apply")
    lab.fill("Rate of layer_9_decay", "2e-2")
    lab.expect_value("[g['lr'] for g in wb.param_groups() if g['name'].endswith('9_decay')]", [0.02])

    lab.run(
        "from tests.models import snapshot, train\nbefore, head = snapshot(model.layer1), model.fc.weight.clone()\n"
        "train(model.train(), x, torch.optim.AdamW(wb.param_groups()))\n"
        "assert snapshot(model.layer1)['tensors'] == before['tensors'] and not torch.equal(model.fc.weight, head)\n"
        f"assert abs((model.layer4[1].conv2.weight == 0).float().mean() - {amount}) < 1e-5"
    )


def test_a_click_that_fails_shows_why_and_changes_nothing(lab):
    lab.show(SHOW)
    lab.pick("stem")
    lab.open_tab("Replace")
    lab.field("Replacement").select_option(label="identity (1 layer)")
    lab.click("Replace")
    expect(lab.message).to_contain_text("blocks.0.conv1")
    assert lab.value("snapshot(wb.model) == snapshot(convnet())")


def test_the_screen_catches_up_with_changes_by_hand_and_survives_a_reload(lab):
    lab.show(SHOW)
    lab.run("wb.model.fc.weight.data.zero_(); wb.model.drop = nn.Tanh()")
    expect(lab.row("fc")).to_contain_text("89%")
    expect(lab.row("drop")).to_contain_text("Tanh")
    lab.command("docmanager:save")
    lab.page.reload()
    lab.wait_for_kernel()
    lab.pick("stem")
    lab.expect_value("wb.selection.roots", ["stem"])


def test_a_running_cell_updates_the_screen_and_a_click_on_an_older_state_is_refused(lab):
    lab.show(SHOW)
    lab.open_tab("Freeze")
    lab.start(
        "import pathlib, time\nwb.model.fc.weight.data.zero_()\n"
        "while not pathlib.Path('go').exists():\n    wb.refresh(); time.sleep(0.02)\nwb.prune('stem', 0.5)",
        cell=1,
    )
    expect(lab.row("fc")).to_contain_text("89%")
    expect(lab.panel).to_contain_class("wb-busy")
    lab.panel.get_by_role("button", name="Freeze", exact=True).click()
    (lab.server.folder / "go").touch()
    lab.finish(cell=1)
    expect(lab.message).to_contain_text("The model changed after you clicked")
    assert lab.value("[step.edit for step in wb.recipe]") == ["prune"]


def test_a_click_uses_the_pick_and_the_slider_that_the_kernel_has_not_yet_heard_of(lab):
    lab.show(SHOW)
    lab.open_tab("Prune")
    lab.screen.evaluate(  # in one task of the browser, so that no answer of the kernel comes in between
        """screen => {
            for (const name of ["stem", "fc"]) {
                const label = screen.querySelector(`[data-name="${name}"] .wb-name`);
                const clientY = label.getBoundingClientRect().top + 5;
                label.dispatchEvent(new MouseEvent("click", {bubbles: true, clientY}));
            }
            const slider = screen.querySelector('input[aria-label="Amount"]');
            for (slider.value of [0.6, 0.7, 0.8]) slider.dispatchEvent(new Event("input"));
            [...screen.querySelectorAll(".wb-panel button")].find((each) => each.textContent === "Apply").click();
        }"""
    )
    expect(lab.code_line).to_have_text('wb.prune("fc", amount=0.8)')


def test_an_interrupt_rolls_a_long_edit_back(lab):
    lab.show(SHOW)
    lab.run(
        "import pathlib, time\n"
        "def stall(model, arguments):\n"
        "    while model.fc.out_features == 10:\n        pathlib.Path('stalled').touch(); time.sleep(0.02)\n"
        "hook = wb.model.register_forward_pre_hook(stall)"
    )
    lab.open_tab("Replace")
    lab.panel.get_by_role("button", name="Replace head").click()
    lab.wait_until((lab.server.folder / "stalled").exists)
    lab.command("notebook:interrupt-kernel")
    expect(lab.message).to_contain_text("Interrupted")
    lab.run("hook.remove(); assert snapshot(wb.model) == snapshot(convnet())")


def test_two_views_stay_in_step_and_closing_frees_the_model(lab):
    lab.show(SHOW)
    lab.show(
        "import ipywidgets, weakref, gc\nfrom workbench import widgets\nheld = weakref.ref(wb.model)\n"
        "ipywidgets.HBox([widgets.LayerTree(wb), widgets.FreezePanel(wb)])",
        cell=2,
    )
    second = lab.page.locator(".jp-Cell").nth(2)
    lab.pick("stem")
    expect(second.locator('[data-name="stem"]')).to_have_attribute("aria-checked", "true")
    expect(second).to_contain_text("stem: 4 tensors")
    lab.click("Freeze", within=second)
    expect(lab.code_line).to_have_text('wb.freeze("stem")')
    lab.click("Undo", within=lab.header)
    expect(second.get_by_role("img", name="frozen")).to_have_count(0)
    lab.run("wb.close(); gc.collect(); assert held() is None")
    expect(lab.header.locator(".wb")).to_have_attribute("data-closed", "This workbench is closed.")


def test_running_the_cell_again_piles_up_nothing(lab):
    count = (
        "[len(__import__('ipywidgets').widgets.widget._instances), "
        "sum(type(each) is ConvNet for each in (__import__('gc').collect(), __import__('gc').get_objects())[1])]"
    )
    counts = []
    for _ in range(6):
        lab.show(SHOW)
        lab.open_tab("Weights")
        counts.append(lab.value(count))
    assert counts[-1] == counts[-3]  # IPython itself keeps the last three results


def test_every_tab_with_the_keyboard_alone(lab):
    lab.show(SHOW)
    lab.run("wb.selection = 'blocks.1'; wb.calibrate([images()]); torch.save(convnet(1).state_dict(), 'other.pth')")
    keyboard, strip = lab.page.keyboard, lab.screen.locator(".wb-tab-strip")
    buttons = {"Freeze": "Freeze", "Replace": "Replace head", "Prune": "Apply", "Slim": "Apply", "Rates": "Apply"}
    buttons |= {"Quality": "Re-estimate BatchNorm", "Load": "Load", "History": "Check the model"}
    lab.screen.get_by_label("Filter").focus()
    lab.tab_to("Look")

    def use(title):
        lab.wait_for_tool(title)
        expect(lab.screen.get_by_role("tabpanel", name=title)).to_be_visible()
        if title == "Load":
            keyboard.press("Tab")
            keyboard.type("other.pth\n")
            expect(lab.panel.get_by_role("button", name="Load", exact=True)).to_be_enabled()
        if title in buttons:
            lab.tab_to(buttons[title])
            keyboard.press("Enter")
            expect(lab.message).to_have_attribute("data-tone", "done")
            lab.tab_to(title, key="Shift+Tab", role="tab")

    for group in strip.get_by_role("tablist", name="Groups of tools").get_by_role("tab").all():
        expect(group).to_be_focused()
        titles = group.get_attribute("title").split(", ")
        has_second_row = titles != [group.get_attribute("aria-label")]
        if has_second_row:
            keyboard.press("Tab")
        for title in titles:
            use(title)
            if has_second_row:
                keyboard.press("ArrowRight")
        if has_second_row:
            keyboard.press("Shift+Tab")
        keyboard.press("ArrowRight")
    edits = ["reestimate_norms", "freeze", "replace_head", "prune", "slim", "set_rates", "load"]
    assert lab.value("sorted(step.edit for step in wb.recipe)") == sorted(edits)


def test_numbers_and_texts_are_shown_whole(lab):
    lab.show("""wb = workbench.Workbench(nn.Sequential(nn.Linear(4, 2000), nn.ReLU()), torch.ones(1, 4))
wb.attach(torch.optim.Adam(wb.model.parameters(), betas=(0.9, 0.9999)))
for _ in range(10):
    wb.freeze(), wb.unfreeze()
wb""")
    lab.open_tab("Train")
    expect(lab.field("Beta of group 0")).to_have_value("0.9999")
    lab.open_tab("Rebuild")
    assert lab.panel.get_by_role("listitem").last.evaluate("row => row.scrollWidth <= row.clientWidth")
    lab.open_tab("History")
    lab.panel.scroll_into_view_if_needed()
    expect(lab.panel.get_by_text("now", exact=True)).to_be_in_viewport()
    lab.show("""from workbench.widgets import blocks, panel, PrunePanel
class Ranks(PrunePanel):
    def draw(self):
        yield blocks.slider("rank", "Rank", 1, 2000, 1, percent=False)
    rank = panel.traitlets.Int(1024).tag(sync=True)
Ranks(wb)""")
    expect(lab.page.locator(".wb-slider output")).to_have_text("1024")
