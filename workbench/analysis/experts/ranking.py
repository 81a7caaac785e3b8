"""Which experts matter least, by the best data at hand. The edit and the screen both ask here."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.analysis.channels.ranking import batches_to_rank_on
from workbench.analysis.channels.scores import Scores
from workbench.analysis.experts.finding import Mixture
from workbench.analysis.experts.survey import Survey
from workbench.analysis.experts.usage import Usage, measure_usage
from workbench.analysis.measure.calibration_data import Calibration, calibration_of
from workbench.analysis.measure.stand_ins import example_batch
from workbench.base.errors import WorkbenchError, quoted
from workbench.model.running.context import ModelContext
from workbench.model.structure.tree import Tree
from workbench.tensors.deferred import deferred_of, values_of

CALIBRATION = "the calibration data"


class ExpertRanking(NamedTuple):
    scores: dict[Mixture, Scores]
    note: str
    usage: dict[Mixture, Usage]  # empty if nothing ran
    sources: tuple[str, ...] = ()


def rank_experts(
    mixtures: Sequence[Mixture], context: ModelContext, calibration: Calibration | None, *, insist: bool = False
) -> ExpertRanking:
    """With `insist`, the example inputs are used even if they look like placeholders."""
    tree = context.tree()
    if any(tensor.is_meta for tensor in tree.parameters.values()):
        return by_weight_norm(mixtures, tree, ", since a model on the meta device has no activations")
    sources: tuple[str, ...]
    if calibration is not None:
        batches, sources = list(calibration.batches), (CALIBRATION,)
    else:
        named, obstacle = batches_to_rank_on(example_batch(context, "Ranking experts"), context, insist=insist)
        if obstacle:
            return by_weight_norm(mixtures, tree, f", since {obstacle}")
        batches, sources = list(named.values()), tuple(named)
    usage = measure_usage(mixtures, batches, context, across_ranks=bool(calibration and calibration.is_distributed))
    if broken := [each.name for each in mixtures if not np.isfinite(usage[each].scores).all()]:
        raise WorkbenchError(f"The experts of {quoted(broken)} give NaN or infinity. Load sound weights first.")
    idle = [each for each in mixtures if not usage[each].tokens]
    scores = {each: usage[each].scores for each in mixtures} | by_weight_norm(idle, tree).scores
    note = f"Ranked by routing weight times output norm, on {' and '.join(sources)}."
    note += (
        f" {quoted(each.name for each in idle)} could not be measured there, and went by weight norm." if idle else ""
    )
    return ExpertRanking(scores, note, usage, sources)


def rank_with_shares(survey: Survey) -> ExpertRanking:
    """The default ranking of the targeted mixtures, with their usage even if it goes by weight norm."""
    context, mixtures = survey.context, survey.targeted
    if any(parameter.is_meta for parameter in context.model.parameters()):
        raise WorkbenchError("Routing depends on the weights, and this model is on the meta device. Load them first.")
    ranking = rank_experts(mixtures, context, calibration_of(context))
    return ranking._replace(
        usage=ranking.usage or measure_usage(mixtures, [example_batch(context, "Routing")], context)
    )


def by_weight_norm(mixtures: Sequence[Mixture], tree: Tree, reason: str = "") -> ExpertRanking:
    """The L2 norm of all the parameters that go with an expert."""
    scores = {}
    for mixture in mixtures:
        squares = np.zeros(mixture.size)
        for name, axis in mixture.axes.items():
            if tree.tensors[name].is_parameter:
                squares += _squares(tree.tensors[name].tensor, axis)
        for expert in range(mixture.size):
            tensors = [slot.tensor for layer in mixture.members(expert) for slot in layer.parameters()]
            squares[expert] += sum(_squares(tensor, None)[0] for tensor in tensors)
        if np.isnan(squares).any():
            raise WorkbenchError(f"The experts of {mixture.name!r} hold NaN. Load sound weights first.")
        scores[mixture] = np.sqrt(squares)
    if mixtures and not any(each.any() for each in scores.values()):
        note = "With no weights to rank, experts went by position. Use Workbench(..., weights=path) to rank."
        return ExpertRanking(scores, note, {})
    return ExpertRanking(scores, f"Ranked by weight norm{reason}.", {})


def _squares(tensor: Tensor, axis: int | None) -> Scores:
    if tensor.is_meta and not deferred_of(tensor):
        return np.zeros(1)
    values = values_of(tensor).detach()
    parts = [values] if axis is None else values.unbind(axis)
    return np.array([float(torch.linalg.vector_norm(part.float())) ** 2 for part in parts])
