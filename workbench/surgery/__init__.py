"""The core: each edit as a plain function of a model, for scripts that need neither history nor widgets."""

from workbench.measure.sparsity import density, kth_magnitude, sample, sparsity
from workbench.surgery.channels import SlimMultiheadAttention, channel_groups, slim
from workbench.surgery.finalizing import finalize
from workbench.surgery.freezing import freeze, unfreeze
from workbench.surgery.input_channels import set_input_channels
from workbench.surgery.layers import flatten, get_layer, parameters_without_head, select, set_layer, walk
from workbench.surgery.pruning.edit import prune
from workbench.surgery.pruning.mask_edits import adopt_masks, compare_masks, get_masks, release_masks
from workbench.surgery.pruning.methods import PruningLayer, register_pruning_method
from workbench.surgery.rates.depths import layer_depths
from workbench.surgery.rates.edits import param_groups
from workbench.surgery.rates.matchers import JOIN_PREVIOUS, group_modules, group_parameters
from workbench.surgery.removing import remove
from workbench.surgery.repair.norms import reestimate_norms
from workbench.surgery.replacing.edit import replace
from workbench.surgery.replacing.frozen_batch_norm import FrozenBatchNorm
from workbench.surgery.replacing.head import replace_head
from workbench.surgery.replacing.registry import register_replacement
from workbench.surgery.shrinking.edit import shrink

__all__ = [
    "JOIN_PREVIOUS",
    "FrozenBatchNorm",
    "PruningLayer",
    "SlimMultiheadAttention",
    "adopt_masks",
    "channel_groups",
    "compare_masks",
    "density",
    "finalize",
    "flatten",
    "freeze",
    "get_layer",
    "get_masks",
    "group_modules",
    "group_parameters",
    "kth_magnitude",
    "layer_depths",
    "param_groups",
    "parameters_without_head",
    "prune",
    "reestimate_norms",
    "register_pruning_method",
    "register_replacement",
    "release_masks",
    "remove",
    "replace",
    "replace_head",
    "sample",
    "select",
    "set_input_channels",
    "set_layer",
    "shrink",
    "slim",
    "sparsity",
    "unfreeze",
    "walk",
]
