"""The default ranking of units without calibration data: by activations if there is real data, else by weight norm."""

import math
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from workbench.analysis.channels.activations import Activations, next_token_losses
from workbench.analysis.channels.analysis import Analysis
from workbench.analysis.channels.grouping import CoupledGroup
from workbench.analysis.channels.scores import Scores, magnitudes
from workbench.analysis.measure.calibration_data import Batch
from workbench.analysis.measure.metric import fingerprint
from workbench.analysis.measure.padding import find_padding
from workbench.analysis.measure.stand_ins import example_batch, is_placeholder, reads_plain_text, sampled_text
from workbench.base.errors import describe_error, quoted
from workbench.base.torch_private import pytree
from workbench.model.running.context import ModelContext
from workbench.model.running.example import Example
from workbench.model.running.observing import observing
from workbench.model.running.quick_products import quick_products
from workbench.model.structure.tree import unwrap
from workbench.tensors.ranks import world_size

MAGNITUDE, ACTIVATIONS = RANKINGS = "magnitude", "activations"
EXAMPLE, SAMPLED = "the example inputs", "text sampled from the model"
_MOST_TOKENS = 512  # of the example, since the backward pass holds their activations
_LIKELY = 0.8  # of the loss of a uniform guess. Random token ids cost a trained model more than that guess.


class Ranking(NamedTuple):
    scores: dict[CoupledGroup, Scores]
    sources: tuple[str, ...]  # the data that it ran on; none for weight norm
    note: str


class _Run(NamedTuple):
    activations: Activations | None
    sources: tuple[str, ...] = ()
    obstacle: str = ""  # continues "since ..."


class _Kept:
    run: tuple[Hashable, _Run] | None = None


def rank(analysis: Analysis, groups: Iterable[CoupledGroup], context: ModelContext, *, insist: bool = False) -> Ranking:
    """With `insist`, the example inputs are used even if they look like placeholders."""
    scores, kept = magnitudes(analysis, groups), context.attachment(_Kept)
    if any(tensor.is_meta for tensor in analysis.runnable.tensors.values()):
        return Ranking(scores, (), "Ranked by weight norm, since a model on the meta device has no activations.")
    conditions = _conditions(context, insist)
    if kept.run is None or kept.run[0] != conditions:
        with quick_products(context.model):
            kept.run = conditions, _run(analysis, context, insist)
    activations, sources, obstacle = kept.run[1]
    if activations is None:
        return Ranking(scores, (), f"Ranked by weight norm, since {obstacle}.")
    seen = {group: own for group in scores if (own := activations.scores(analysis, group)) is not None}
    why = "no plain layer reads enough of their activations"
    if not seen:
        return Ranking(scores, (), f"Ranked by weight norm, since {why} on {' and '.join(sources)}.")
    unseen = [group.name for group in scores if group not in seen]
    rest = f" The units of {quoted(unseen)} went by weight norm: {why}." if unseen else ""
    return Ranking(scores | seen, sources, f"Ranked by activations on {' and '.join(sources)}.{rest}")


def is_ranked(context: ModelContext) -> bool:
    """Whether `rank` would answer without running the model."""
    run = context.attachment(_Kept).run
    return run is not None and run[0] == _conditions(context, False)


def _conditions(context: ModelContext, insist: bool) -> Hashable:
    return fingerprint(context), context.example, insist


def _run(analysis: Analysis, context: ModelContext, insist: bool) -> _Run:
    model, example, found = context.model, example_batch(context, "Ranking units"), Activations(analysis)
    try:
        batches, obstacle = batches_to_rank_on(example, context, insist=insist)
        for batch in batches.values():
            (found.add_text if SAMPLED in batches else found.add)(model, batch)
    except Exception as error:  # the model may lack a backward pass, or memory for one, and can be cut all the same
        return _Run(None, obstacle=f"recording the activations fails ({describe_error(error)})")
    return _Run(found if batches else None, tuple(batches), obstacle)


def batches_to_rank_on(example: Batch, context: ModelContext, *, insist: bool) -> tuple[dict[str, Batch], str]:
    """What stands in for calibration data, by its source. If nothing can, the text continues "since ..."."""
    is_shared = not insist and world_size() > 1
    if reads_plain_text(context.model, example.example):
        batches, opening = {SAMPLED: sampled_text(context.model, seed=0)}, _opening(example, context)
        is_real = insist or (not is_shared and _is_likely(opening, context))
        return {EXAMPLE: opening, **batches} if is_real else batches, ""
    if is_shared:
        return {}, "each process may have other example inputs, and all must cut the same units"
    if not insist and is_placeholder(example.example):
        return {}, "the example inputs look random or constant. Real ones rank better"
    return {EXAMPLE: example}, ""


def _opening(batch: Batch, context: ModelContext) -> Batch:
    def shortened(tensor: Tensor) -> Tensor:
        return tensor[: max(1, _MOST_TOKENS // tensor.shape[1]), :_MOST_TOKENS]

    inputs = pytree.tree_map_only(
        Tensor, shortened, batch.whole if isinstance(batch.whole, Tensor | tuple) else dict(batch.whole)
    )
    return Batch(0, Example(inputs), find_padding(context.tree(), inputs), inputs)


def _is_likely(batch: Batch, context: ModelContext) -> bool:
    root: Any = unwrap(context.model)
    if is_placeholder(batch.example):
        return False
    with observing(context.model):
        loss = float(next_token_losses(root, batch).mean())
    return loss < _LIKELY * math.log(root.get_input_embeddings().weight.shape[0])
