"""After a change of structure: does the model still do what users will do next?

A check that fails is tried again on the model as it was, and blocks the edit only if it passed there.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor

from workbench.base.errors import WorkbenchError, describe_error
from workbench.base.formatting import percent
from workbench.base.torch_private import registered
from workbench.integrations import generating
from workbench.model.journal import Journal
from workbench.model.journal.changes import Change, Resize, SetChild, SetChildren
from workbench.model.running import token_ids
from workbench.model.running.backward import run_backward
from workbench.model.running.context import ModelContext
from workbench.model.running.example import Example
from workbench.model.running.observing import observing, unfused_attention
from workbench.model.running.quick_products import quick_products
from workbench.model.running.skipped_products import for_shapes
from workbench.model.running.trace import RunError
from workbench.model.running.training_mode import observing_training
from workbench.model.structure.tree import Tree, unwrap
from workbench.tensors.chunks import has_values

_UNCHANGED = "Nothing was changed. To make changes that only fit together, use `with wb.transaction():`."


class Checked(NamedTuple):
    passed: list[str]
    notes: list[str]


class _Check(NamedTuple):
    name: str
    run: Callable[[], bool]  # raises if the model fails, and returns False if it could not be tried


def check_use(context: ModelContext, journal: Journal, start: int = 0) -> Checked:
    """Raises if the journal's changes from `start` on have broken the model. It needs example inputs."""
    context.forget_trace()
    checked = Checked([], [])
    if context.example is None:
        return checked
    example = context.example
    try:
        output = _run_example(context, example)
    except RunError as error:
        if _passed_before(lambda: bool(context.trace(again=True)), journal, start):
            raise WorkbenchError(
                f"This change does not fit: after it, the model fails on the example inputs {error.where}. {_UNCHANGED}"
            ) from error
        return Checked(
            [], [f"Not checked: the model fails on the example inputs {error.where}, and failed before too."]
        )
    checked.passed.append("a forward pass")
    for check in _checks(context, example, _loss(output), journal.changes[start:]):
        try:
            checked.passed.extend([check.name] if check.run() else [])
        except Exception as error:
            if _passed_before(check.run, journal, start):
                raise WorkbenchError(
                    f"This change does not fit: it breaks {check.name} ({describe_error(error)}). {_UNCHANGED}"
                ) from error
            checked.notes.append(f"Not checked: {check.name}, which failed before too ({describe_error(error)}).")
    return checked


def _run_example(context: ModelContext, example: Example) -> Any:
    with suppress(Exception), quick_products(context.model), observing(context.model), unfused_attention():
        return example.call(unwrap(context.model))
    context.trace()  # several times slower than a plain run, but it says in which layer
    return None


def _passed_before(run: Callable[[], bool], journal: Journal, start: int) -> bool:
    with journal.as_before(start):
        try:
            return run()
        except Exception:
            return False


def _checks(
    context: ModelContext, example: Example, loss: Tensor | None, changes: Sequence[Change]
) -> Iterator[_Check]:
    if not changes:
        return
    model, tree = unwrap(context.model), context.tree()

    runs_in_training: list[bool] = []

    def train() -> bool:
        with observing_training(model):
            example.call(model)
        runs_in_training.append(True)
        return True

    def backward() -> bool:  # a detector needs targets to run in training mode
        return run_backward(model, example, training=bool(runs_in_training))

    def finite_loss() -> bool:
        with observing(model):
            again = _loss(example.call(model))
        if again is not None and not again.isfinite().all():
            raise ValueError(f"it is {again.sum().item()}")
        return again is not None

    if loss is not None and has_values(loss):
        yield _Check("the loss", (lambda: True) if loss.isfinite().all() else finite_loss)
    yield _Check("training mode", lambda: for_shapes(model, train, example))
    if any(isinstance(each, SetChild | SetChildren) for each in changes):  # a cut leaves the graph as it was
        yield _Check("a backward pass", lambda: for_shapes(model, backward, example))
    if paths := _changed_embeddings(tree, changes):
        yield _Check("the highest token id", lambda: _takes_last_token(context.tree(), example, paths))
    for generator in generating.generators(tree):
        yield _generation(generator, example)


def _loss(output: Any) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return loss if isinstance(loss, Tensor) else None


def _generation(model: Any, example: Example) -> _Check:
    errors: list[float] = []

    def run() -> bool:
        if (prompt := generating.prompt_for(model, example.inputs)) is None:
            return False
        errors.append(generating.cache_error(model, prompt))
        # The second run is of the model as it was. If that is nearly as far off, the edit is not the cause.
        limit = generating.rounding_error(model)
        if not errors[-1] <= (limit if len(errors) == 1 else min(limit, errors[0] / 3)):
            raise ValueError(
                f"the logits differ by {percent(errors[-1], 1)} with the KV cache. To generate without one, set "
                "model.generation_config.use_cache = False"
            )
        return True

    return _Check(f"generation {'with and ' if generating.uses_cache(model) else ''}without the KV cache", run)


def _changed_embeddings(tree: Tree, changes: Sequence[Change]) -> list[str]:
    """The paths of those that have been replaced, or have another number of rows."""
    resized = {
        id(each.tensor)
        for each in changes
        if isinstance(each, Resize) and each.tensor.shape[:1] != each.other.shape[:1]
    }
    placed = {id(registered(each.parent._modules, each.key)) for each in changes if isinstance(each, SetChild)}
    tables = [layer for layer in tree.layers.values() if token_ids.is_table(layer)]
    return [each.path for each in tables if id(each.module) in placed or id(each.module.weight) in resized]


def _takes_last_token(tree: Tree, example: Example, paths: list[str]) -> bool:
    tables = [
        layer.module.get_parameter("weight") for path in paths if token_ids.is_table(layer := tree.layers.get(path))
    ]
    if (
        not tables
        or (found := token_ids.with_token(tree, example, {id(each) for each in tables}, min(map(len, tables)) - 1))
        is None
    ):
        return False
    if (error := token_ids.run_with_lookups(tree, found[0], {})) is not None:
        raise error
    return True
