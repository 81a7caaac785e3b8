"""Removing channels, MLP units and heads from any model, with a check of every cut."""

from workbench.surgery.channels.attention import SlimMultiheadAttention
from workbench.surgery.channels.listing import ChannelGroup, ChannelGroups, channel_groups
from workbench.surgery.channels.report import SlimReport
from workbench.surgery.channels.resizing import resize_to
from workbench.surgery.channels.shape_files import save_shapes
from workbench.surgery.channels.slimming import slim

__all__ = [
    "ChannelGroup",
    "ChannelGroups",
    "SlimMultiheadAttention",
    "SlimReport",
    "channel_groups",
    "resize_to",
    "save_shapes",
    "slim",
]
