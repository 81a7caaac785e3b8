"""`Workbench` methods that load checkpoints."""

from workbench.facade.base import Facade


class LoadingMethods(Facade):
    pass
