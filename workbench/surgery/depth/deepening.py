"""What must follow when a list of blocks gets longer: positions, counts, lists by block, and configs."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from torch import nn

from workbench.base.errors import quoted
from workbench.integrations import configs
from workbench.model.journal import Journal
from workbench.model.running.example import observing
from workbench.model.structure.size_attributes import is_settings
from workbench.model.structure.tree import Layer, Tree
from workbench.surgery.cut import set_config
from workbench.surgery.depth.block_counts import _ABOUT_DEPTH, _COUNTS_BLOCKS
from workbench.surgery.depth.containers import _HOLDS_A_POSITION, Thinning


@dataclass
class Deepening:
    container: Layer  # as it was before
    sources: list[int]  # for each block now in it, the position that it or its original had
    renamed: bool

    def grown(self, name: str, value: Any) -> Any:
        """What a count, a list by block or a list of the stages' depths becomes. Anything else stays."""
        length = len(self.container.children)
        if type(value) is int and value == length and _COUNTS_BLOCKS.search(name):
            return len(self.sources)
        if type(value) not in (list, tuple) or not _ABOUT_DEPTH.search(name):
            return value
        stages = [int(step) for step in self.container.path.split(".") if step.isdecimal()][-1:]
        if stages and stages[0] < len(value) and value[stages[0]] == length:
            return type(value)(len(self.sources) if index in stages else item for index, item in enumerate(value))
        return type(value)(value[position] for position in self.sources) if len(value) == length else value


def follow_in_layers(deepening: Deepening, journal: Journal) -> None:
    """Attributes such as `layer_idx`, which place a block in the cache, and such as `num_layers` on what runs them."""
    holders, offsets = [], defaultdict(set)
    blocks = [block for block in deepening.container.module._modules.values() if block is not None]
    for position, (source, block) in enumerate(zip(deepening.sources, blocks, strict=True)):
        for module in block.modules():
            for name, value in vars(module).items():
                if type(value) is int and name[0] != "_" and _HOLDS_A_POSITION.search(name):
                    offsets[name].add(value - source)
                    holders.append((module, name, value - source + position))
    for module, name, value in holders:
        if len(offsets[name]) == 1 and getattr(module, name) != value:
            journal.set_attribute(module, name, value)
    owner = Thinning(deepening.container, [], 0).owner.module
    config = vars(owner).get("config")
    for holder in [owner, config] if is_settings(config) and not hasattr(config, "from_dict") else [owner]:
        for name, value in list(vars(holder).items()):
            if name[0] != "_" and (grown := deepening.grown(name, value)) is not value:
                journal.set_attribute(holder, name, grown)


def follow_in_configs(
    deepenings: list[Deepening], tree: Tree, journal: Journal, *, shared: bool
) -> tuple[dict[str, Any], list[str]]:
    """Bring transformers configs in line. Returns what was set, by the path of its holder, and a note on each."""
    values: dict[str, Any] = {}
    notes = []
    for layer in configs.configured(tree):
        inside = {id(each.module) for each in layer.walk()}
        if own := [deepening for deepening in deepenings if id(deepening.container.module) in inside]:
            with observing(layer.module):
                update = _described(layer, own)
            values |= update.values
            unshared = " It gives each copy parameters of its own." if shared and not update.obstacle else ""
            notes.append(configs.note(layer, update) + unshared)
    set_config(values, tree, journal)
    return values, notes


def _described(layer: Layer, deepenings: list[Deepening]) -> configs.ConfigUpdate:
    """An encoder and a decoder may be equally deep, so the fields to change are found by building the model."""
    choices = {}
    for name, value in configs.config_fields(layer.module.config):
        fates = [each.grown(name.rpartition(".")[2], value) for each in deepenings]
        if changed := [fate for fate in fates if fate is not value]:
            choices[name] = [value, *changed]
    by_block = [name for name, options in choices.items() if not isinstance(options[0], int)]
    shapes = {name: tensor.shape for name, tensor in layer.module.named_parameters(remove_duplicate=False)}

    def mismatch(twin: nn.Module) -> tuple[float, str]:
        theirs = {name: tensor.shape for name, tensor in twin.named_parameters(remove_duplicate=False)}
        wrong = [name for name in shapes | theirs if shapes.get(name) != theirs.get(name)]
        # A cut model may differ from every twin in each shape, so a missing block must weigh more than that.
        return len(wrong) + len(shapes.keys() ^ theirs.keys()), f"the model that it builds differs in {quoted(wrong)}"

    values, obstacle = configs.search(layer, choices, dict.fromkeys(choices, 1), mismatch, by_block)
    update = configs.ConfigUpdate({layer.path: values} if values else {}, obstacle=obstacle)
    try:
        twin = configs.rebuild(layer.module, values)
    except Exception:  # the search has put the cause in `obstacle`
        return update
    update.values |= configs.adopt(layer, twin, values).values  # some parts hold a copy of the config
    return update
