"""The front end's files. anywidget takes one module as text, so ours are joined here, and installing needs no Node."""

import functools
import re
from pathlib import Path

_STATIC = Path(__file__).parent / "static"
_IMPORT = re.compile(r'^import \{([^}]*)\} from "(\.[^"]+)";$', re.M)
_EXPORT = re.compile(r"^export (?=(?:function|class|const) (\w+))", re.M)


@functools.cache
def script(entry: str) -> str:
    """A module with all that it imports. Each keeps a scope of its own. Only named imports are understood."""
    joined: dict[Path, tuple[str, str]] = {}

    def linked(path: Path) -> str:
        source = path.read_text(encoding="utf-8")
        return _IMPORT.sub(
            lambda found: f"const {{{found[1]}}} = {variable((path.parent / found[2]).resolve())};", source
        )

    def variable(path: Path) -> str:
        if path not in joined:
            source, name = linked(path), f"module{len(joined)}"
            exports = ", ".join(_EXPORT.findall(source))
            joined[path] = name, f"const {name} = (() => {{\n{_EXPORT.sub('', source)}\nreturn {{ {exports} }};\n}})();"
        return joined[path][0]

    main = linked(_STATIC / entry)
    return "\n".join([*(source for _, source in joined.values()), main])


@functools.cache
def styles(*names: str) -> str:
    return "\n".join((_STATIC / name).read_text(encoding="utf-8") for name in ("theme.css", *names))
