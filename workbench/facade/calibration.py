"""`Workbench` methods that calibrate, measure quality and shrink."""

from workbench.facade.base import Facade


class CalibrationMethods(Facade):
    pass
