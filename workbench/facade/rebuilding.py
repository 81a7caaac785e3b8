"""`Workbench` methods that rebuild a model from its parts and watch it train."""

from workbench.facade.base import Facade


class RebuildingMethods(Facade):
    pass
