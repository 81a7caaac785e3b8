"""The core: each edit as a plain function of a model, for scripts that need neither history nor widgets."""

from workbench.analysis.channels.listing import channel_groups
from workbench.model.state.attention import SlimMultiheadAttention
from workbench.model.state.frozen_batch_norm import FrozenBatchNorm
from workbench.surgery.assembling.function import assemble
from workbench.surgery.checkpointing import checkpoint_activations, keep_activations
from workbench.surgery.depth.duplicating import duplicate
from workbench.surgery.depth.removing import remove
from workbench.surgery.distilling.edit import distill
from workbench.surgery.edit import Edit
from workbench.surgery.embeddings import resize_embedding
from workbench.surgery.finalizing import finalize
from workbench.surgery.folding import fold_norms
from workbench.surgery.freezing import freeze, unfreeze
from workbench.surgery.freezing_rows import freeze_rows, unfreeze_rows
from workbench.surgery.input_channels import set_input_channels
from workbench.surgery.inserting import insert
from workbench.surgery.layers import flatten, get_layer, parameters_without_head, select, set_layer, walk
from workbench.surgery.loading.edit import load
from workbench.surgery.loading.peft_adapter import load_adapter
from workbench.surgery.lora import add_lora, merge_lora
from workbench.surgery.low_rank import factorize
from workbench.surgery.merging.edit import merge
from workbench.surgery.pruning.edit import prune
from workbench.surgery.pruning.mask_edits import adopt_masks, compare_masks, get_masks, release_masks
from workbench.surgery.pruning.methods import PruningLayer, register_pruning_method
from workbench.surgery.quantizing.edit import quantize
from workbench.surgery.quantizing.releasing import release_grids
from workbench.surgery.rates.depths import layer_depths
from workbench.surgery.rates.matchers import JOIN_PREVIOUS, group_modules, group_parameters
from workbench.surgery.rates.rules import param_groups
from workbench.surgery.repair.norms import reestimate_norms
from workbench.surgery.replacing.edit import replace
from workbench.surgery.replacing.head import replace_head
from workbench.surgery.replacing.registry import register_replacement
from workbench.surgery.report import Report
from workbench.surgery.shrinking.edit import shrink
from workbench.surgery.slimming.edit import slim
from workbench.surgery.slimming.resizing import resize_to
from workbench.surgery.vocabulary.edit import trim_vocabulary
from workbench.tensors.sparsity import density, kth_magnitude, sample, sparsity

__all__ = [
    "JOIN_PREVIOUS",
    "Edit",
    "FrozenBatchNorm",
    "PruningLayer",
    "Report",
    "SlimMultiheadAttention",
    "add_lora",
    "adopt_masks",
    "assemble",
    "channel_groups",
    "checkpoint_activations",
    "compare_masks",
    "density",
    "distill",
    "duplicate",
    "factorize",
    "finalize",
    "flatten",
    "fold_norms",
    "freeze",
    "freeze_rows",
    "get_layer",
    "get_masks",
    "group_modules",
    "group_parameters",
    "insert",
    "keep_activations",
    "kth_magnitude",
    "layer_depths",
    "load",
    "load_adapter",
    "merge",
    "merge_lora",
    "param_groups",
    "parameters_without_head",
    "prune",
    "quantize",
    "reestimate_norms",
    "register_pruning_method",
    "register_replacement",
    "release_grids",
    "release_masks",
    "remove",
    "replace",
    "replace_head",
    "resize_embedding",
    "resize_to",
    "sample",
    "select",
    "set_input_channels",
    "set_layer",
    "shrink",
    "slim",
    "sparsity",
    "trim_vocabulary",
    "unfreeze",
    "unfreeze_rows",
    "walk",
]
