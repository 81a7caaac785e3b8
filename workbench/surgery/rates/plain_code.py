"""The frozen flags and the param groups as Python that needs only the model."""

import re
import textwrap
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from torch import nn

from workbench.base.errors import quoted
from workbench.model.state.constraints import CONSTRAINTS
from workbench.model.state.held_norms import FROZEN_STATISTICS
from workbench.model.structure.rate_plan import RatePlan
from workbench.model.structure.tree import Tree
from workbench.model.structure.wrappers import ANY_WRAPPER_PART
from workbench.surgery.python_code import Code, call, literal
from workbench.surgery.rates.globs import Globs
from workbench.surgery.rates.groups import ParamGroup, all_groups, optimizer_groups

_WIDTH = 112
_FUNCTION = """\
def make_param_groups(model):
{imports}    from fnmatch import fnmatchcase

    parameters = {parameters}
    groups = []

    def named(*globs):
        return {{name for name in parameters if any(fnmatchcase(name, glob) for glob in globs)}}

    def add(name, names, **options):
        if params := [p for key, p in parameters.items() if key in names and p.requires_grad]:
            groups.append({{"params": params, "name": name, **options}})

{twins}{body}
    assert sum(len(group["params"]) for group in groups) == {count}, "This code was written for another model."
    return groups


param_groups = make_param_groups(model)
"""
_TWINS = """\
    def add_twins(name, names, **options):
        add(f"{name}_decay", names - no_decay, **options)
        add(f"{name}_no_decay", names & no_decay, **{**options, "weight_decay": 0.0})

"""


class _Line(NamedTuple):
    """A call that adds groups. The numbers in `head`, and the `power` of the layer decay, may count along in a loop."""

    head: str
    power: int | None
    rate: str  # with {} for the power
    tail: str


def groups_code(tree: Tree, plan: RatePlan) -> str:
    count = sum(len(group["params"]) for group in optimizer_groups(tree, plan))
    keys, parameters = _keys(tree)
    globs, groups = Globs(keys.values()), all_groups(tree, plan)
    frozen = {keys[name] for name, each in tree.parameters.items() if not each.requires_grad}
    body = [f"frozen = {_set_code(globs, frozen, frozen)}"] * bool(frozen)
    body += ["for name, p in parameters.items():", f"    p.requires_grad = {'name not in frozen' if frozen else True}"]

    exempt = {keys[name] for group in groups if group.is_exempt for name in group.parameters}
    unsplit = {keys[name] for group in groups if group.picked and not group.is_exempt for name in group.parameters}
    no_decay, definition = _no_decay(tree, keys, globs, exempt, unsplit)
    lines = list(_lines({group: {keys[name] for name in group.parameters} for group in groups}, globs, no_decay))
    has_twins = any(line.head.startswith("add_twins") for line in lines)
    if has_twins or any(line.head.endswith(" no_decay") for line in lines):
        body.append(f"no_decay = {definition}")
    body += _in_loops(lines)
    text = "\n".join(f"    {part}" for line in body for part in _wrapped(line))
    imports = "    import re\n" * ("re.sub" in parameters)
    return "".join(_comments(tree)) + _FUNCTION.format(
        imports=imports, twins=_TWINS * has_twins, parameters=parameters, body=text, count=count
    )


def _keys(tree: Tree) -> tuple[dict[str, str], str]:
    """What the code calls each parameter, and how it comes by those names. It serves with or without the wrappers."""
    raw = {id(parameter): name for name, parameter in tree.model.named_parameters()}
    keys = {name: raw[id(parameter)] for name, parameter in tree.parameters.items()}
    used = dict.fromkeys(part for name, key in keys.items() if name != key for part in ANY_WRAPPER_PART.findall(key))
    pattern = rf"\b({'|'.join(used)})\."
    if used and all(re.sub(pattern, "", key) == name for name, key in keys.items()):  # a layer may be called "module"
        stripped = f're.sub(r"{pattern}", "", name)'
        return {name: name for name in keys}, f"{{{stripped}: p for name, p in model.named_parameters()}}"
    return keys, "dict(model.named_parameters())"


def _no_decay(
    tree: Tree, keys: dict[str, str], globs: Globs, exempt: set[str], either: set[str]
) -> tuple[set[str], str]:
    """The parameters that are exempt from weight decay, with any of `either`, and the code for them."""
    is_lazy = any(map(nn.parameter.is_lazy, tree.parameters.values()))
    vectors = set() if is_lazy else {keys[name] for name, each in tree.parameters.items() if each.ndim == 1}
    parts = []
    if vectors and vectors <= exempt | either:
        parts.append("{name for name, p in parameters.items() if p.ndim == 1}")
    else:
        vectors = set()
    if patterns := globs.covering(exempt - vectors, exempt | vectors):
        parts.append(call("named", patterns))
    return vectors | exempt, " | ".join(parts)


def _set_code(globs: Globs, wanted: set[str], allowed: Collection[str]) -> str:
    """By what it has, or, if that is much shorter, by what it lacks."""
    direct = call("named", patterns := globs.covering(wanted, allowed))
    if len(patterns) <= 2:
        return direct
    around = [globs.around(wanted)]
    inside = globs.matching(around[0])
    lacking = globs.covering(inside.difference(allowed), set(globs.names) - wanted)
    return min(direct, f"({call('named', around)} - {call('named', lacking)})", key=len)


def _members_code(globs: Globs, members: set[str], no_decay: set[str]) -> str:
    if no_decay and members <= no_decay:
        return _set_code(globs, members, members | (set(globs.names) - no_decay)) + " & no_decay"
    if no_decay and members.isdisjoint(no_decay):
        return _set_code(globs, members, members | no_decay) + " - no_decay"
    return _set_code(globs, members, members)


def _lines(members: dict[ParamGroup, set[str]], globs: Globs, no_decay: set[str]) -> Iterator[_Line]:
    """One for each group that trains, or for two that differ only in weight decay."""
    groups = [group for group in members if any(each.requires_grad for each in group.parameters.values())]
    while groups:
        group = groups.pop(0)
        family, names = group.name.removesuffix("_decay"), members[group]
        twin = groups[0] if groups and family != group.name and groups[0].name == f"{family}_no_decay" else None
        is_like = twin and twin.settings == group.settings | {"weight_decay": 0}
        if twin and is_like and names.isdisjoint(no_decay) and members[twin] <= no_decay:
            names = names | members[groups.pop(0)]
            yield _line(group, f"add_twins({literal(family)}, {_set_code(globs, names, names)}")
        else:
            yield _line(group, f"add({literal(group.name)}, {_members_code(globs, names, no_decay)}")


def _line(group: ParamGroup, head: str) -> _Line:
    rule, power, rate = group.rule, None, repr(group.lr)
    if group.depth is not None and group.lr == rule.lr * rule.layer_decay**group.below_top:
        power, rate = group.below_top, f"{rule.lr!r} * {rule.layer_decay!r} ** {{}}"
    options = {name: value for name, value in group.settings.items() if name != "lr"}
    return _Line(head, power, rate, call("", [Code("")], options)[1:])


def _text(line: _Line, power: object) -> str:
    rate = line.rate.partition(" ")[0] if power == 0 else line.rate.format(power)
    return f"{line.head}, lr={rate}{line.tail}"


def _in_loops(lines: Sequence[_Line]) -> Iterator[str]:
    """Runs of depths that differ only in their numbers become loops."""
    start = 0
    while start < len(lines):
        times, period = max((_repeats(lines[start:], period), period) for period in (1, 2))
        if times < 3:
            yield _text(lines[start], lines[start].power)
            start += 1
            continue
        yield f"for i in range({times}):"
        for line, following in zip(lines[start : start + period], lines[start + period :], strict=False):
            head = _counting(line.head, following.head, lambda n: f"{{i + {n}}}" if n else "{i}")
            head = re.sub(r'"[^"]*"', lambda text: "f" * ("{" in text[0]) + text[0], head)
            yield "    " + _text(line._replace(head=head), f"({line.power} - i)")
        start += times * period


def _repeats(lines: Sequence[_Line], period: int) -> int:
    times = 1
    while (times + 1) * period <= len(lines) and all(
        _is_step(lines[n], lines[n + period], lines[n + times * period], times) for n in range(period)
    ):
        times += 1
    return times


def _is_step(first: _Line, second: _Line, line: _Line, step: int) -> bool:
    """Whether a loop that starts with `first` and `second` gives `line` at this step."""
    if not re.fullmatch(r'[\w.*+&", ()-]*', first.head, re.ASCII):  # an f-string would read other characters anew
        return False
    power = None if first.power is None else first.power - step
    return line == first._replace(head=_counting(first.head, second.head, lambda n: str(n + step)), power=power)


def _counting(first: str, second: str, shown: Callable[[int], str]) -> str:
    """The first text, with `shown` for each number that is one higher in the second."""
    following = iter(re.findall(r"[0-9]+", second))

    def number(found: re.Match[str]) -> str:
        counts = next(following, "") == str(int(found[0]) + 1) and found[0] == str(int(found[0]))
        return shown(int(found[0])) if counts else found[0]

    return re.sub(r"[0-9]+", number, first)


def _wrapped(line: str) -> list[str]:
    """Broken between arguments, and never inside a string."""
    tokens = re.findall(r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|,(?! )|, (?=[0-9-])|[^,"'])+(?:, )?""", line)
    lines, indent = [tokens[0]], " " * (len(line) - len(line.lstrip()) + 4)
    for token in tokens[1:]:
        if len(lines[-1]) + len(token) > _WIDTH and not line.startswith("for "):
            lines[-1:] = [lines[-1].rstrip(), indent]
        lines[-1] += token
    return lines


def _comments(tree: Tree) -> Iterator[str]:
    for kind in CONSTRAINTS.values():
        if owners := [name for name, owner in kind.owners(tree).items() if kind.of(tree, owner) is not None]:
            text = f"Not repeated here: the {kind.noun} on {quoted(owners)}."
            if kind is FROZEN_STATISTICS:
                text = (
                    f"Plain PyTorch cannot freeze the running statistics of {quoted(owners)}. "
                    "To keep them, call .eval() on those layers after each model.train()."
                )
            yield from (f"# {line}\n" for line in textwrap.wrap(text, _WIDTH))
