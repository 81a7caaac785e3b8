"""A program written against a release keeps working: public names, arguments and flags may only be added.

After adding one, run `python -m tests.test_public_names` and `python -m scripts.api_reference`.
"""

import json
from pathlib import Path

from scripts import api_reference
from workbench.cli import build_parser

SNAPSHOT = Path(__file__).with_name("public_names.json")


def current():
    names = {}
    for module, name, value in api_reference.public_objects():
        taken = api_reference.parameters(value) or []
        names[f"{module.__name__}.{name}"] = [f"{'*' * (each.kind == each.KEYWORD_ONLY)}{each}" for each in taken]
    for command, parser in build_parser()._subparsers._group_actions[0].choices.items():
        flags = [f"*{flag}=" for action in parser._actions for flag in action.option_strings]
        names[f"workbench {command}"] = [action.dest for action in parser._actions if not action.option_strings] + flags
    return names


def accepts_all_calls_of(old, new):
    """Positional arguments keep their places, all keep their defaults, and new ones are optional."""
    in_order = [each for each in old if not each.startswith("*")]
    added = set(new) - set(old)
    return new[: len(in_order)] == in_order and set(old) <= set(new) and all("=" in a or "**" in a for a in added)


def broken():
    now, released = current(), json.loads(SNAPSHOT.read_text(encoding="utf-8"))
    return [name for name, old in released.items() if name not in now or not accepts_all_calls_of(old, now[name])]


def test_nothing_public_has_gone_or_changed():
    assert broken() == []


def test_the_snapshot_has_every_public_name():
    assert current() == json.loads(SNAPSHOT.read_text(encoding="utf-8"))


def test_the_reference_is_current():
    assert api_reference.PAGE.read_text(encoding="utf-8") == api_reference.reference()


if __name__ == "__main__":
    assert not SNAPSHOT.exists() or not broken(), broken()
    lines = [f"{json.dumps(name)}: {json.dumps(arguments)}" for name, arguments in current().items()]
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
