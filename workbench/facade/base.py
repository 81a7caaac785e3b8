"""What every group of `Workbench` methods builds on."""

from workbench.editing.editor import Editor
from workbench.facade.screen_state import ScreenState


class Facade:
    _editor: Editor

    @property
    def _screen(self) -> ScreenState:
        return ScreenState.of(self._editor)
