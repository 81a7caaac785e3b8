"""The editor of a model that was assembled from another. Its recipe and its code start from the original."""

from torch import Tensor

from workbench.editing import provenance
from workbench.editing.editor import Editor
from workbench.editing.recipe import Recipe, Step
from workbench.editing.script import script
from workbench.model.running.context import ModelContext
from workbench.surgery.assembling.edit import Assemble, Assembly
from workbench.surgery.edit import Callables
from workbench.surgery.lineage import Lineage, lineage_of, set_lineage
from workbench.surgery.report import Report


class AssembledEditor(Editor):
    def __init__(self, context: ModelContext, parent: Editor, edit: Assemble, assembly: Assembly) -> None:
        before = lineage_of(parent.context.model)
        baseline = before.baseline.for_copies(assembly.copies)
        lineage = set_lineage(context.model, Lineage(baseline, list(before.steps), edits=list(before.edits)))
        super().__init__(context, budget=parent.history.budget)
        weights, given = provenance.record(edit, parent.context, lambda: [step.weights for step in parent.recipe()])
        step = Step(edit.kind, edit.request(), assembly.result, edit.callables() | given, weights)
        earlier = parent._origin if isinstance(parent, AssembledEditor) else []
        self._origin: list[list[Step]] = [*earlier, *(entry.steps for entry in parent.history.done), [step]]
        self._original_name = parent.recipe().model
        self._original_example = getattr(parent, "_original_example", parent.context.example)
        lineage.extend([step])

    def recipe(self) -> Recipe:
        return Recipe((*(step for steps in self._origin for step in steps), *super().recipe()), self._original_name)

    def code(self) -> str:
        return script([*self._origin, *(entry.steps for entry in self.history.done)], self._original_example)

    def apply_recipe(self, recipe: Recipe, callables: Callables, *, dry_run: bool = False) -> Report:
        """Of a recipe for the same assembly, only the steps after it are left to do."""
        steps, parts = list(recipe), self._origin[-1][0].result["parts"]
        done = [
            n for n, step in enumerate(steps, 1) if step.edit == Assemble.kind and step.result.get("parts") == parts
        ]
        if done:
            recipe = Recipe([*self._adapter_weights(steps[done[-1] - 1], callables), *steps[done[-1] :]])
        return super().apply_recipe(recipe, callables, dry_run=dry_run)

    def _adapter_weights(self, assembly: Step, callables: Callables) -> list[Step]:
        """A load of the weights that the recipe's adapters were given with, where this assembly has others."""
        own = {(record["at"][-1], record.get("fingerprint")) for record in self._origin[-1][0].weights}
        paths, state = assembly.result["parts"], dict[str, Tensor]()
        for record in assembly.weights:
            if "fingerprint" in record and (record["at"][-1], record["fingerprint"]) not in own:
                values = provenance.given_values(record, {**assembly._callables, **callables})
                for path in (path for path, entry in paths if entry == f"+{record['at'][-1]}"):
                    state |= {f"{path}.{key}": value for key, value in values.items()}
        request = {"source": {"callable": "state_dict"}, "match": "exact", "adapt": False}
        return [Step("load", request, _callables={"state_dict": state})] if state else []  # type: ignore[dict-item]
