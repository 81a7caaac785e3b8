"""Say a renaming of many tensors in a few rules."""

import re
from collections.abc import Iterable, Iterator, Mapping
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import product

from workbench.checkpoints.rules import bare, compile_rule, rename_one


def summarize(wanted: Mapping[str, str], bystanders: Iterable[str] = ()) -> dict[str, str]:
    """A few rules that give each name its wanted one, and put no bystander in their way."""
    bystanders = list(bystanders)
    direct = _find_rules(wanted, bystanders, 0.0)
    # One broad rule, and one more for the few names that it takes the wrong way, may be much shorter.
    broad = _find_rules(wanted, bystanders, 0.125) if len(direct) > 3 else direct
    return broad if 2 * len(broad) <= len(direct) else direct


def _find_rules(wanted: Mapping[str, str], bystanders: list[str], detours: float) -> dict[str, str]:
    """`detours` is the share of the names that a rule moves which it may take further from their goal."""
    current = {name: name for name in (*wanted, *bystanders)}
    goals = set(wanted.values())
    rules: dict[str, str] = {}

    def helps(name: str, new: str) -> bool:
        if name not in wanted:
            return new not in goals
        # A part that a rule brings in must be one that the name ends up with.
        is_direct = set(new.split(".")) <= {*current[name].split("."), *wanted[name].split(".")}
        return is_direct and _distance(new, wanted[name]) < _distance(current[name], wanted[name])

    def is_fit(moves: Iterable[tuple[str, str]]) -> bool:
        moved = astray = 0
        for name, new in moves:
            if new != current[name]:
                moved += 1
                if not helps(name, new):
                    astray += 1
                    if astray > detours * len(wanted) or current[name] == wanted.get(name, current[name]):
                        return False
        return astray <= detours * moved

    # A name waits for whichever holds its place, as when every index moves up by one.
    for name in sorted(wanted, key=lambda name: _chain_length(name, wanted)):
        while current[name] != wanted[name]:
            for old, new in _candidates(current[name].split("."), wanted[name].split(".")):
                rule, needle = compile_rule(old, new), max(bare(old).split("*"), key=len).strip(".")
                if old in rules or rule(current[name]) == current[name]:
                    continue
                moves = ((other, rule(now)) for other, now in current.items() if needle in now)
                if helps(name, rule(current[name])) and is_fit(moves):
                    rules[old] = new
                    current |= {other: rule(now) for other, now in current.items() if needle in now}
                    break
            else:
                return _one_by_one(wanted)
    exact = all(rename_one(name, rules, set()) == goal for name, goal in wanted.items())
    return rules if exact and len(set(current.values())) == len(current) else _one_by_one(wanted)


def _one_by_one(wanted: Mapping[str, str]) -> dict[str, str]:
    return {f"^{name}$": goal for name, goal in wanted.items() if name != goal}


def _chain_length(name: str, wanted: Mapping[str, str]) -> int:
    seen = set()
    while name in wanted and name not in seen:
        seen.add(name)
        name = wanted[name]
    return len(seen)


def _edits(old: list[str], new: list[str]) -> list[tuple[int, int, int, int]]:
    """The stretches that differ. Equal ends are set aside first: an index also occurs by chance in the middle."""
    shortest = min(len(old), len(new))
    tail = next((count for count in range(shortest) if old[-1 - count] != new[-1 - count]), shortest)
    head = next((count for count in range(shortest - tail) if old[count] != new[count]), shortest - tail)
    middle = SequenceMatcher(None, old[head : len(old) - tail], new[head : len(new) - tail], autojunk=False)
    return [(a + head, b + head, c + head, d + head) for tag, a, b, c, d in middle.get_opcodes() if tag != "equal"]


@lru_cache(maxsize=2**14)
def _distance(name: str, goal: str) -> int:
    return sum(b - a + d - c for a, b, c, d in _edits(name.split("."), goal.split(".")))


def _candidates(old: list[str], new: list[str]) -> Iterator[tuple[str, str]]:
    """Rules for the first difference, from the most general to the one for this name alone."""
    start, end, new_start, new_end = _edits(old, new)[0]
    # The parts to quote on each side of it. The last part, such as `weight`, would only split a layer in two.
    spans = sorted(product(range(start + 1), range(max(len(old) - end, 1))), key=lambda span: (sum(span), span[1]))
    for wild, (left, right) in product((True, False), spans):
        lead, trail = (
            ["*" if wild and part.isdigit() else part for part in parts]
            for parts in (old[start - left : start], old[end : end + right])
        )
        before = ".".join([*lead, *old[start:end], *trail]) + ("$" if end == len(old) else "")
        after = ".".join([*lead, *new[new_start:new_end], *trail])
        swaps_a_word = end - start == new_end - new_start == 1
        if re.search(r"[^\d.*$]", before) and (left < start or swaps_a_word):  # an index alone says too little
            yield before, after
        if left == start:
            yield f"^{before}", after
    yield f"^{'.'.join(old)}$", ".".join(new)
