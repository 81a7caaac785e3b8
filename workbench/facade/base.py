"""What every group of `Workbench` methods builds on."""

from workbench.editing.editor import Editor


class Facade:
    _editor: Editor
