import pytest

from workbench.base.formatting import bytes_text, figure, percent, saving


@pytest.mark.parametrize(
    ("share", "decimals", "text"),
    [
        (0, 1, "0%"),
        (1, 1, "100%"),
        (0.314, 0, "31%"),
        (0.3146, 1, "31.5%"),
        (0.996, 0, ">99%"),
        (0.99999, 1, ">99.9%"),
        (0.99999, None, ">99%"),
        (0.004, 0, "<1%"),
        (1e-9, 1, "<0.1%"),
        (1e-7, 0, "0%"),
        (0.0017, None, "0.17%"),
        (2.5e-8, None, "2.5e-6%"),
        (12.5, None, "1250%"),
    ],
)
def test_a_share_is_not_rounded_to_all_or_none(share, decimals, text):
    assert percent(share, decimals) == text


@pytest.mark.parametrize(
    ("count", "text"), [(0, "0 B"), (999, "999 B"), (1000, "1.0 kB"), (46_796_608, "46.8 MB"), (999_999_999, "1.0 GB")]
)
def test_bytes_are_in_powers_of_a_thousand(count, text):
    assert bytes_text(count) == text


def test_a_saving_is_shown_however_small():
    assert [saving(10**6, after) for after in (10**6, 999_990, 750_000, 1)] == [
        "",
        " (−0.001%)",
        " (−25%)",
        " (over 99% less)",
    ]


def test_a_figure_is_written_as_in_a_field_of_the_screen():
    values = [0.0, 1e-4, 8.0612e-7, -0.00999, 0.009999, 0.05, 1234.5, 2.5e6, float("inf"), float("nan")]
    assert " ".join(map(figure, values)) == "0 1e-4 8.06e-7 -9.99e-3 0.01 0.05 1230 2.5e6 inf nan"
