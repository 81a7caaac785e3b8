"""The parts of the screen. Each takes a `Workbench`, and also works alone in any ipywidgets layout."""

from workbench.widgets.diff_view import DiffView
from workbench.widgets.explorer import CheckpointExplorer
from workbench.widgets.header import CodeLine, Header
from workbench.widgets.layer_tree import LayerTree
from workbench.widgets.panels.adapter import AdapterPanel
from workbench.widgets.panels.compare import ComparePanel
from workbench.widgets.panels.distill import DistillPanel
from workbench.widgets.panels.experts import ExpertsPanel
from workbench.widgets.panels.freeze import FreezePanel
from workbench.widgets.panels.hand_off import HandOffPanel
from workbench.widgets.panels.history import HistoryPanel
from workbench.widgets.panels.load import LoadPanel
from workbench.widgets.panels.merge import MergePanel
from workbench.widgets.panels.metric import MetricPanel
from workbench.widgets.panels.prune import PrunePanel
from workbench.widgets.panels.quality import QualityPanel
from workbench.widgets.panels.quantize import QuantizePanel
from workbench.widgets.panels.rates import RatesPanel
from workbench.widgets.panels.rebuild import RebuildPanel
from workbench.widgets.panels.replace import ReplacePanel
from workbench.widgets.panels.sensitivity import SensitivityPanel
from workbench.widgets.panels.shrink import ShrinkPanel
from workbench.widgets.panels.slim import SlimPanel
from workbench.widgets.panels.train import TrainPanel
from workbench.widgets.panels.vocabulary import VocabularyPanel
from workbench.widgets.panels.weights import WeightsPanel
from workbench.widgets.screen import Screen
from workbench.widgets.timeline_view import TimelineView

__all__ = [
    "AdapterPanel",
    "CheckpointExplorer",
    "CodeLine",
    "ComparePanel",
    "DiffView",
    "DistillPanel",
    "ExpertsPanel",
    "FreezePanel",
    "HandOffPanel",
    "Header",
    "HistoryPanel",
    "LayerTree",
    "LoadPanel",
    "MergePanel",
    "MetricPanel",
    "PrunePanel",
    "QualityPanel",
    "QuantizePanel",
    "RatesPanel",
    "RebuildPanel",
    "ReplacePanel",
    "Screen",
    "SensitivityPanel",
    "ShrinkPanel",
    "SlimPanel",
    "TimelineView",
    "TrainPanel",
    "VocabularyPanel",
    "WeightsPanel",
]
