"""`Workbench` methods that remove channels and blocks."""

from workbench.facade.base import Facade


class ChannelMethods(Facade):
    pass
