"""`Workbench` methods that rebuild a model from its parts."""

from workbench.facade.training import TrainingMethods


class RebuildingMethods(TrainingMethods):
    pass
