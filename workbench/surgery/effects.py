"""What a recorded step did, as far as code outside its edit has to know. No such code names a kind of edit."""

import dataclasses
from collections.abc import Mapping, Sequence


@dataclasses.dataclass(frozen=True)
class Effects:
    """An edit gives these from `Edit.effects`. The defaults are right for one that does none of these things."""

    cuts_widths: bool = False  # a hand-off may then need padding, or a uniform cut
    keeps_architecture: bool = False  # though it is replayed, an adapter still fits the unedited model
    replaces_base: bool = False  # it loaded a whole model, which an adapter is then for
    froze: Sequence[str] = ()  # parameters that trained until then
    new_heads: Sequence[str] = ()  # layers that it initialized, which train in full beside LoRA
    num_classes: int | None = None  # of those heads
    statistics_move: Mapping[str, bool] = dataclasses.field(default_factory=dict)  # by layer, what the user asked for
    kept_tokens: Sequence[int] = ()  # if it renumbered the tokens: the old id of each new one
    old_vocabulary_size: int = 0
    renumbers_calibration: bool = False  # a script then has to calibrate before this step
