"""Patterns that pick tensor names, and rules that rename them.

A rule replaces whole parts of a dotted name, at the first place where they occur: {"gamma": "weight"}. `^` ties it to
the start and `$` to the end, `*` stands for one part, and `re:` starts a regular expression.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import accumulate

from workbench.base.errors import WorkbenchError, did_you_mean
from workbench.base.patterns import REGEX, name_matcher, regular_expression

Rules = Mapping[str, str]
Patterns = str | Iterable[str]


def as_patterns(patterns: Patterns | None) -> tuple[str, ...]:
    listed = () if patterns is None else patterns
    found = tuple(listed) if isinstance(listed, Iterable) and not isinstance(listed, str) else (listed,)
    if not all(isinstance(pattern, str) for pattern in found):
        raise WorkbenchError(
            f"{patterns!r} is not a pattern of names. Pass text such as 'head' or '*.bias', or a list."
        )
    return found


def matching(pattern: str, names: Iterable[str], place: str, *, required: bool = True) -> list[str]:
    """The names at or under a path or a glob, or in which a regular expression is found."""
    names = list(names)
    if pattern.startswith(REGEX):
        found = list(filter(name_matcher(pattern, anywhere=True), names))
    else:
        path = pattern.rstrip("./")
        at, under = name_matcher(path), name_matcher(f"{path}[./]*")
        found = [name for name in names if f"{name}.".startswith((f"{path}.", f"{path}/")) or at(name) or under(name)]
    if required and not found:
        raise WorkbenchError(f"No tensor of '{place}' matches {pattern!r}.{_nearest(pattern, names)}")
    return found


def covering(names: Iterable[str], others: Iterable[str]) -> list[str]:
    """The fewest paths that have all of `names` under them, and none of `others`."""
    holding = {path for name in others for path in paths_to(name)}
    return list(dict.fromkeys(next((p for p in paths_to(name) if p not in holding), name) for name in names))


def paths_to(name: str) -> Iterator[str]:
    return accumulate(name.split("."), "{}.{}".format)


def _nearest(pattern: str, names: list[str]) -> str:
    depth = pattern.strip("^$.").count(".") + 1
    paths = dict.fromkeys(".".join(name.split(".")[:depth]) for name in names)
    return did_you_mean(pattern, paths) or f" Its names look like {next(iter(names), '')!r}."


def as_rules(rules: Rules | Iterable[tuple[str, str]] | None) -> dict[str, str]:
    try:
        found = {} if rules is None else dict(rules)
        if all(isinstance(side, str) for rule in found.items() for side in rule):
            return found
    except (TypeError, ValueError):
        pass
    raise WorkbenchError(f"rename={rules!r} is not a dict of rules. Write it as in rename={{'backbone': 'encoder'}}.")


@lru_cache(maxsize=512)
def compile_rule(old: str, new: str) -> Callable[[str], str]:
    if old.startswith(REGEX):
        expression = regular_expression(old)
        try:
            expression.sub(new, "")
        except (re.error, IndexError) as error:
            raise WorkbenchError(f"{new!r} is not a replacement for {old!r}: {error}. Correct the rule.") from None
        return lambda name: expression.sub(new, name)
    before, after = (bare(side).split(".") if bare(side) else [] for side in (old, new))
    if after.count("*") > before.count("*"):
        raise WorkbenchError(f"The rule {old!r}: {new!r} has more '*' on its right than on its left. Remove one.")
    # Names are matched with a dot at each end, so that every part has one on both sides.
    body = "".join(r"\.([^.]+)" if part == "*" else re.escape(f".{part}") for part in before)
    ending = r"(?=\.\Z)" if old.endswith("$") else r"(?=\.)"
    pattern = re.compile(("^" if old.startswith("^") else "") + body + ending)

    def fill(match: re.Match[str]) -> str:
        captured = iter(match.groups())
        return "".join(f".{next(captured) if part == '*' else part}" for part in after)

    return lambda name: pattern.sub(fill, f".{name}.", count=1)[1:-1]


def bare(side: str) -> str:
    return side.removeprefix("^").removesuffix("$").strip(".")


def rename_one(name: str, rules: Rules, used: set[str]) -> str:
    written = set()
    for old, new in rules.items():
        # What an earlier rule wrote is left alone, so that {"a": "b", "b": "a"} swaps.
        if not bare(old) or bare(old) not in written:
            renamed = compile_rule(old, new)(name)
            if renamed != name or bare(old) == bare(new):
                used.add(old)
                written.add(bare(new))
            name = renamed
    return name


def apply_rules(rules: Rules, names: Iterable[str], place: str) -> dict[str, str]:
    """The new name of each name. Rules apply in order; each must change something, and no two names may merge."""
    used: set[str] = set()
    renamed = {name: rename_one(name, rules, used) for name in names}
    for old in rules:
        if old not in used:
            hint = _nearest(old, list(renamed))
            if bare(old) and any(bare(old) in name for name in renamed):
                hint += f" A rule replaces whole parts of a name. For less, write {f're:{re.escape(bare(old))}'!r}."
            raise WorkbenchError(f"The rule {old!r} renames no tensor of '{place}'.{hint}")
    origins: dict[str, str] = {}
    for name, new in renamed.items():
        if origins.setdefault(new, name) != name:
            raise WorkbenchError(
                f"The rules give both {origins[new]!r} and {name!r} the name {new!r}. Narrow a rule, or drop one."
            )
    return renamed
