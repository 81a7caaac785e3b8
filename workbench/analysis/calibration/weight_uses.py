"""Where a model multiplies by each weight, and the order in which those products run."""

from dataclasses import dataclass, field

from torch import Tensor, nn

from workbench.analysis.calibration.products import MatmulLayout
from workbench.analysis.calibration.residual_scales import ResidualScale
from workbench.analysis.measure.calibration_data import Calibration
from workbench.tensors.ranks import from_all_ranks


@dataclass(eq=False)
class WeightUse:
    name: str
    weight: Tensor
    layout: MatmulLayout
    callers: list[nn.Module]  # the modules that run once and make every product with the weight, outermost first
    call_count: int = 0  # in one run
    bias: Tensor | None = None
    norm_mean: Tensor | None = None  # of a BatchNorm that takes the output
    residual: nn.Module | None = None  # the output is added to this module's input
    residual_scale: ResidualScale = field(default_factory=ResidualScale)  # on the way there
    has_other_readers: bool = False  # something other than a product reads the weight, as an embedding would
    is_plain: bool = False  # it is the weight of a layer that does nothing else
    bytes_per_element: float = 0  # of the larger of its input and output, for each element of a batch

    @property
    def module(self) -> nn.Module | None:
        """None if only the whole run holds every product."""
        return self.callers[-1] if self.callers else None


@dataclass
class ExecutionOrder:
    """Weight uses in the order of their modules' calls. `order` has that order for all the modules that ran."""

    uses: list[WeightUse] = field(default_factory=list)
    order: dict[nn.Module | None, int] = field(default_factory=dict)

    def bytes_per_element(self, *, with_teacher: bool) -> float:
        return (2 if with_teacher else 1) * max((use.bytes_per_element for use in self.uses), default=0)


def agreed(uses: list[WeightUse], calibration: Calibration) -> list[WeightUse]:
    """Every rank has to sum the same statistics in the same order."""
    if not calibration.is_distributed:
        return uses
    by_name = {use.name: use for use in uses}
    lists = from_all_ranks(list(by_name))
    everywhere = set(by_name).intersection(*lists)
    return [by_name[name] for name in lists[0] if name in everywhere]
