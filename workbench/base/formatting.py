"""Numbers, shares and sizes as text."""


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def saving(before: int, after: int) -> str:
    """Such as " (−25%)", to follow a size. It is empty if nothing was saved."""
    if after >= before:
        return ""
    share = 1 - after / before
    if share >= 0.01:
        return f" (−{share:.0%})"
    return f" (−{100 * share:.1g}%)" if share >= 1e-4 else " (under 0.01% less)"


def short_number(value: float) -> str:
    """11,689,512 as "11.7 M"."""
    for size, unit in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size * 0.9995:
            return f"{value / size:.{0 if value >= size * 99.95 else 1}f} {unit}"
    return f"{value:.0f}"
