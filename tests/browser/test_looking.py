from playwright.sync_api import expect


def test_an_outlier_is_seen_from_afar_and_reached_by_mouse_and_by_keyboard(lab):
    lab.show("""torch.manual_seed(0)
model = nn.Sequential(nn.Linear(1500, 1200))
model[0].weight.data[700, 321] = -7.25
wb = workbench.Workbench(model)
wb""")
    picture, readout = lab.panel.locator(".wb-picture"), lab.panel.locator(".wb-readout b")
    canvas = picture.locator("canvas")
    expect(picture).to_have_attribute("data-window", "0 1200 0 1500")
    canvas.scroll_into_view_if_needed()
    box = canvas.bounding_box()
    x, y = 321.5 / 1500 * (box["width"] - 26), 26 + 700.5 / 1200 * (box["height"] - 26)
    # The ring around it is in the color of text, and no value is.
    ring = "(c, [x, y]) => [...c.getContext('2d').getImageData(x - 10, y - 10, 20, 20).data]"
    pixels = canvas.evaluate(ring, [x, y])
    assert sum(max(pixels[n : n + 3]) < 70 and pixels[n + 3] > 150 for n in range(0, len(pixels), 4)) > 20

    picture.get_by_role("button", name="Next outlier").click()
    expect(readout).to_have_text("[700, 321] = -7.25")
    canvas.press("ArrowRight")
    expect(readout).to_have_text("[700, 322] = " + lab.value("str(model[0].weight.detach().numpy()[700, 322])"))
    expect(picture).not_to_have_attribute("data-window", "0 1200 0 1500")
    near = picture.get_attribute("data-window")
    canvas.hover(position={"x": 120, "y": 90})
    lab.page.mouse.down()
    canvas.hover(position={"x": 20, "y": 40})
    lab.page.mouse.up()
    expect(picture).not_to_have_attribute("data-window", near)
    lab.page.mouse.wheel(0, 5000)
    expect(picture).to_have_attribute("data-window", "0 1200 0 1500")

    lab.run("model[0].weight.data[5, 6] = float('nan')")
    expect(picture).to_contain_text("NaN")


def test_a_bar_of_the_comparison_picks_its_layer_until_the_model_changes(lab):
    lab.show("""import copy
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.Linear(8, 2))
port = copy.deepcopy(model)
port[2].bias.data += 1
wb = workbench.Workbench(model, torch.randn(3, 4))
wb""")
    lab.open_tab("Compare")
    lab.field("Against").select_option(label="port")
    lab.click("Compare")
    expect(lab.panel).to_contain_text("The first difference from the other model is at '2'")
    chart = lab.panel.locator(".wb-errors svg")
    chart.click(position={"x": 46 + (chart.bounding_box()["width"] - 46) * 0.7, "y": 60})
    expect(lab.row("3")).to_have_attribute("aria-checked", "true")
    chart.press("ArrowLeft")
    chart.press("Enter")
    expect(lab.row("2")).to_have_attribute("aria-checked", "true")
    lab.run("port[0].bias.data += 1")
    expect(lab.panel).to_contain_text("Out of date")
    expect(lab.panel.get_by_role("button", name="Pick the first difference")).to_be_disabled()
