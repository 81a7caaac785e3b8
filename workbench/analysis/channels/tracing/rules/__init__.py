"""One rule for each family of operators. Importing a module here registers its rules."""

import torch

from workbench.analysis.channels.tracing.op_call import RULES, OperatorRule, lock_everything
from workbench.analysis.channels.tracing.rules import indexing, movement, pointwise, products, reductions, spatial
from workbench.tensors.dispatch import Operator, family

__all__ = ["indexing", "movement", "pointwise", "products", "reductions", "rule_for", "spatial"]


def rule_for(operator: Operator) -> OperatorRule:
    if found := RULES.get(family(operator)):
        return found
    return pointwise.pointwise if torch.Tag.pointwise in operator.tags else lock_everything
