import subprocess
import sys

# In a process of its own, since a shell changes the interpreter for good.
SESSION = """
import runpy, sys
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance(colors="nocolor")
shell.user_ns["WorkbenchError"] = runpy.run_path(sys.argv[1])["WorkbenchError"]
shell.run_cell('''def inner():
    raise WorkbenchError("No layer matches 'x'.") from KeyError("the cause")
''')
for cell in ["x = 1\\ninner()", "%tb", "{}['other']"]:
    shell.run_cell(cell)
    print("=====")
"""


def test_ipython_shows_our_errors_in_a_few_lines_and_in_full_on_request(tmp_path, monkeypatch):
    from workbench.base import errors

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    printed = subprocess.run([sys.executable, "-c", SESSION, errors.__file__], capture_output=True, text=True).stdout
    short, full, other, _ = printed.split("=====")
    assert len(short.strip().splitlines()) <= 4
    assert all(part in short for part in ("Line 2: inner()", "No layer matches 'x'.", "%tb"))
    assert all(part in full for part in ("the cause", "most recent call last", "No layer matches 'x'."))
    assert "most recent call last" in other
