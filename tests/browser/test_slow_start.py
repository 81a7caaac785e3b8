"""anywidget drops Python's messages to a widget that takes over two seconds to load, as on a busy machine."""

from playwright.sync_api import expect

PAST_THE_DEADLINE = """() => {
    window.timeout = AbortSignal.timeout;
    AbortSignal.timeout = () => {
        const late = new AbortController();
        queueMicrotask(() => late.abort());
        return late.signal;
    };
}"""


def test_a_screen_that_was_slow_to_load_still_works(lab):
    lab.page.evaluate(PAST_THE_DEADLINE)
    try:
        lab.show("wb = workbench.Workbench(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))); wb")
        lab.pick("1")
        lab.open_tab("Freeze")
        lab.click("Freeze")
        expect(lab.code_line).to_have_text('wb.freeze("1")')
    finally:
        lab.page.evaluate("() => void (AbortSignal.timeout = window.timeout)")
    expect(lab.screen.locator(".wb-tab-strip")).to_be_visible()
    lab.errors.clear()  # anywidget reports the deadline
