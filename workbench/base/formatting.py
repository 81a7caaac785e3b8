"""Numbers, shares and sizes as text."""

import math

_BY_CHANCE = 1e-4  # a dense tensor has up to this share of exact zeros, which a whole percentage should not point at


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def percent(share: float, decimals: int | None = 0) -> str:
    """A share that is never rounded to all or none. `decimals=None` keeps two digits, however small it is."""
    if decimals is None and share < 0.0995:
        return f"{100 * share:.2g}%".replace("e-0", "e-")
    decimals = decimals or 0
    step = 0.01 / 10**decimals
    if share in (0, 1) or (not decimals and 0 < share <= _BY_CHANCE):
        return f"{share:.0%}"
    if 0 < share <= step / 2:
        return f"<{step:.{decimals}%}"
    return f">{1 - step:.{decimals}%}" if 1 - step / 2 <= share < 1 else f"{share:.{decimals}%}"


def figure(value: float, digits: int = 3) -> str:
    """0.00075 as "7.5e-4", and 0.05 as "0.05": as the screen's fields and axes do, by `short` in format.js."""
    rounded = float(f"{value:.{digits}g}")
    if not 0 < abs(rounded) < math.inf or 0.01 <= abs(rounded) < 1e6:
        return f"{rounded:g}"
    mantissa, exponent = f"{rounded:e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"


def saving(before: int, after: int) -> str:
    """Such as " (−25%)", to follow a size. It is empty if nothing was saved."""
    if after >= before:
        return ""
    share = 1 - after / before
    if after and share >= 0.995:
        return " (over 99% less)"
    return f" (−{percent(share, 0 if share >= 0.01 else None)})"


def bytes_text(count: float) -> str:
    """46,796,608 as "46.8 MB"."""
    number, _, prefix = short_number(count).partition(" ")
    return f"{number} {prefix}B"


def short_number(value: float) -> str:
    """11,689,512 as "11.7 M"."""
    for size, unit in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size * 0.9995:
            return f"{value / size:.{0 if value >= size * 99.95 else 1}f} {unit}"
    return f"{value:.0f}"


def seconds_text(seconds: float) -> str:
    size, unit = (1, "s") if seconds >= 0.9995 else (1e-3, "ms") if seconds >= 0.9995e-3 else (1e-6, "µs")
    return f"{seconds / size:.3g} {unit}" if seconds >= 1e-6 else "<1 µs"
