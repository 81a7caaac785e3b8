import pytest
from playwright.sync_api import expect

SHOW = """from tests.surgery.rates.test_by_hand import Net, table
wb = workbench.Workbench(Net())
wb.set_rates(0.1, layer_decay=0.5, weight_decay=0.05)
wb"""


@pytest.fixture
def rates(lab):
    lab.show(SHOW)
    lab.open_tab("Rates")
    return lab


def point(lab, depth):
    return lab.panel.get_by_role("slider", name=f"Point of layer_{depth}_decay")


def test_a_row_picks_its_layers_which_then_move_into_a_group(rates):
    rates.pick("fc")
    rates.fill("Name", "head")
    rates.click("Make group")
    expect(rates.field("Name")).to_have_value("")
    row = rates.panel.get_by_role("row").filter(has_text="layer_0_decay")
    row.get_by_role("cell").nth(1).click()
    rates.expect_value("wb.selection.roots", ["stem"])
    expect(row.get_by_role("button", name="layer_0_decay")).to_have_attribute("aria-pressed", "true")
    in_table = row.locator(".wb-group").evaluate("each => getComputedStyle(each, '::before').backgroundColor")
    expect(rates.row("stem").get_by_role("img", name="layer_0_decay")).to_have_css("color", in_table)
    rates.click("Move")
    rates.fill("Options of head", "betas=(0.5, 0.6)")
    rates.expect_value("[table(wb)['stem.weight'].get(key) for key in ('name', 'betas')]", ["head", [0.5, 0.6]])


def test_points_move_by_mouse_and_by_keyboard(rates):
    mouse, keyboard = rates.page.mouse, rates.page.keyboard
    point(rates, 1).hover()
    start, end = (point(rates, depth).bounding_box() for depth in (1, 4))
    mouse.down()
    mouse.move(start["x"], end["y"] + end["height"] / 2, steps=4)
    assert rates.value("len(wb.recipe)") == 1
    mouse.up()
    rates.expect_value("0.04 < table(wb)['blocks.0.up.bias']['lr'] < 0.06", True)  # as high as depth 4, at 0.05

    for key in ("ArrowRight", "PageUp", "Enter"):
        keyboard.press(key)
    expect(rates.field("Rate of layer_2_decay")).to_have_value("0.13")
    expect(point(rates, 2)).to_be_focused()
    keyboard.press("End")
    keyboard.press("Shift+PageDown")
    expect(rates.field("Rate")).to_have_value("0.01")
    assert rates.value("[table(wb)[name]['lr'] for name in ('blocks.1.up.weight', 'blocks.3.up.weight')]") == [
        0.13,
        0.005,
    ]


def test_all_columns_of_bert_are_in_view_in_a_narrow_pane(lab):
    lab.show(
        "import transformers\n"
        "config = transformers.BertConfig(vocab_size=8, hidden_size=12, intermediate_size=8)\n"
        "wb = workbench.Workbench(transformers.BertForSequenceClassification(config))\n"
        "wb.set_rates(2e-5, layer_decay=0.8, weight_decay=0.01, target='bert.encoder', betas=(0.9, 0.999), eps=1e-6)\n"
        "wb.group('classifier', name='head', lr=1e-3)\n"
        "both = [torch.optim.AdamW(wb.param_groups('classifier')), torch.optim.AdamW(wb.param_groups('bert'))]\n"
        "wb.attach(both, scheduler=torch.optim.lr_scheduler.LambdaLR(both[1], lambda _: 0.33))\nwb"
    )
    size = lab.page.viewport_size
    try:
        lab.page.set_viewport_size({"width": 600, "height": 900})
        lab.open_tab("Rates")
        expect(lab.panel.get_by_role("columnheader")).to_have_count(8)
        box = lab.panel.locator(".wb-scroll:has(.wb-group)")
        lab.wait_until(lambda: box.evaluate("each => each.clientWidth < 600"))
        assert box.evaluate("each => each.scrollWidth - each.clientWidth") == 0
        assert box.locator(".wb-group").first.evaluate("each => each.parentElement.clientWidth") > 80
    finally:
        lab.page.set_viewport_size(size)
