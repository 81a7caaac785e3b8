"""Few globs that match exactly some of a model's parameter names."""

import bisect
import fnmatch
import glob
import re
from collections.abc import Collection, Iterable, Iterator


class Globs:
    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self._sorted = sorted(self.names)
        self._matches: dict[str, frozenset[str]] = {}

    def matching(self, pattern: str) -> frozenset[str]:
        if pattern not in self._matches:
            start = re.split(r"[*?\[]", pattern)[0]
            low, high = (bisect.bisect_left(self._sorted, each) for each in (start, start + chr(0x10FFFF)))
            self._matches[pattern] = frozenset(
                filter(re.compile(fnmatch.translate(pattern)).match, self._sorted[low:high])
            )
        return self._matches[pattern]

    def around(self, names: Collection[str]) -> str:
        """The glob of the innermost layer that holds them all."""
        first, last = min(names), max(names)
        ends = [n + 1 for n, letter in enumerate(first) if letter == "." and last.startswith(first[: n + 1])]
        return glob.escape(first[: max(ends, default=0)]) + "*"

    def covering(self, wanted: Collection[str], allowed: Collection[str]) -> list[str]:
        """Globs that together match all of `wanted`, and nothing outside `allowed`, which includes it."""
        left, permitted, patterns = set(wanted), frozenset(allowed), []
        for name in self.names:
            if name in left:
                usable = (each for each in _candidates(name) if self.matching(each) <= permitted)
                patterns.append(max(usable, key=lambda each: len(left & self.matching(each))))
                left -= self.matching(patterns[-1])
        return _with_ranges(patterns)


def _candidates(name: str) -> Iterator[str]:
    """Globs that match the name, the plainest first: its layers from the outside in, itself, and then its like."""
    parts = [glob.escape(part) for part in name.split(".")]
    starts = ["".join(f"{part}." for part in parts[:length]) for length in range(len(parts))]
    yield from (f"{start}*" for start in starts)
    yield ".".join(parts)
    for first, start in enumerate(starts):
        for later in range(len(parts) - 1, first, -1):
            for end in dict.fromkeys([".".join(parts[later:]), ".".join([*parts[later:-1], "*"])]):
                yield f"{start}*.{end}"
                yield f"{start}*." + re.sub(r"(?<=[A-Za-z_])[0-9]+(?=\.)", "*", end)  # bn1 and bn2


def _with_ranges(patterns: list[str]) -> list[str]:
    """Three or more that differ only in the last digit of their first index become one, such as "layers.[0-5].*"."""
    alike: dict[tuple[str, str | None], list[str]] = {}
    for pattern in patterns:
        found = re.search(r"[0-9](?=\.)", pattern)
        key = (pattern[: found.start()], pattern[found.end() :]) if found else (pattern, None)
        alike.setdefault(key, []).append(found[0] if found else "")
    merged = []
    for (before, after), found_digits in alike.items():
        digits = "".join(sorted(found_digits))
        if len(digits) < 3:
            merged += [before + digit + (after or "") for digit in found_digits]
        else:
            merged.append(f"{before}[{f'{digits[0]}-{digits[-1]}' if digits in '0123456789' else digits}]{after}")
    return merged
