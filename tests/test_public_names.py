"""A program written against a release keeps working: public names, arguments and flags may only be added.

After adding one, run `python -m tests.test_public_names` and `python -m scripts.api_reference`.
"""

import inspect
import json
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

from scripts import api_reference
from workbench.cli import build_parser
from workbench.widgets import blocks

SNAPSHOT = Path(__file__).with_name("public_names.json")
ROOT = Path(__file__).parents[1]
# What the architecture page shows for adding an edit or a panel.
EXTENSION_POINTS = [
    "workbench.analysis.solvers.regression.Regression",
    "workbench.model.state.parameter_constraints.ParameterConstraint",
    "workbench.surgery.edit.Edit",
    *(f"workbench.surgery.pruning.methods.{name}" for name in ("METHODS", "FromInputs", "Solution", "Task")),
    "workbench.surgery.report.Report",
    "workbench.widgets.panel.Panel",
    "workbench.widgets.panel.action",
    *(
        f"{blocks.__name__}.{name}"
        for name, value in inspect.getmembers(blocks, inspect.isfunction)
        if value.__module__ == blocks.__name__ and name != "as_json_data"
    ),
]
# How the manual abbreviates.
PREFIXES = {
    "workbench": "workbench",
    "wb": "workbench.Workbench",
    "surgery": "workbench.surgery",
    "training": "workbench.training",
    "widgets": "workbench.widgets",
    "blocks": "workbench.widgets.blocks",
}


def current():
    objects = {f"{module.__name__}.{name}": value for module, name, value in api_reference.public_objects()}
    names = {}
    for name, value in (objects | {name: pkgutil.resolve_name(name) for name in EXTENSION_POINTS}).items():
        taken = api_reference.parameters(value) or []
        names[name] = [f"{'*' * (each.kind == each.KEYWORD_ONLY)}{each}" for each in taken]
    for command, parser in build_parser()._subparsers._group_actions[0].choices.items():
        flags = [f"*{flag}=" for action in parser._actions for flag in action.option_strings]
        names[f"workbench {command}"] = [action.dest for action in parser._actions if not action.option_strings] + flags
    return names


def manual():
    """The pages, examples and notebook cells, without the generated reference."""
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.py")]:
        if path != api_reference.PAGE:
            yield path.read_text(encoding="utf-8")
    for path in ROOT.glob("notebooks/*.ipynb"):
        yield from ("".join(cell["source"]) for cell in json.loads(path.read_text(encoding="utf-8"))["cells"])


def shown_names():
    """The dotted names and the imports in the manual, in full."""
    text = "\n".join(manual())
    dotted = re.findall(
        rf"(?<![\w./\"'-])({'|'.join(PREFIXES)})((?:\.(?!(?:md|py|json|safetensors)\b)[A-Za-z]\w*)+)", text
    )
    imports = re.findall(r"^ *from (workbench[\w.]*) import ([\w, ]+)", text, re.M)
    imported = {f"{module}.{name.split()[0]}" for module, names in imports for name in names.split(",")}
    return imported | {PREFIXES[prefix] + rest for prefix, rest in dotted}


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


def test_the_snapshot_covers_what_the_manual_shows():
    known = json.loads(SNAPSHOT.read_text(encoding="utf-8"))
    modules = {name.rpartition(".")[0] for name in known}
    # As in `wb.model.fc`, what follows a property belongs to its value.
    shown = {re.sub(r"^(workbench\.Workbench\.\w+).*", r"\1", name) for name in shown_names()}
    assert "workbench.widgets.TrainPanel" in shown
    assert shown - known.keys() - modules == set()


def test_every_public_name_is_reachable_after_a_bare_import():
    names = [name for name in json.loads(SNAPSHOT.read_text(encoding="utf-8")) if " " not in name]
    script = "\n".join(
        ["import workbench", *sorted({".".join(name.split(".")[:3]) for name in names if name.split(".")[1].islower()})]
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_the_manual_constructs_no_class_whose_constructor_is_left_out():
    received = "|".join(each.__name__ for each in api_reference.RECEIVED)
    assert re.findall(rf"\b(?:{received})\(", "\n".join(manual())) == []


def test_the_reference_is_current():
    assert api_reference.PAGE.read_text(encoding="utf-8") == api_reference.reference()


if __name__ == "__main__":
    assert not SNAPSHOT.exists() or not broken(), broken()
    lines = [f"{json.dumps(name)}: {json.dumps(arguments)}" for name, arguments in current().items()]
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
