"""`Workbench` methods that build param groups."""

from typing import Any

from workbench.base.errors import WorkbenchError, quoted
from workbench.facade.base import Facade
from workbench.model.structure.rate_plan import Matcher
from workbench.model.structure.targets import Target
from workbench.surgery.rates.by_hand import PickGroup, Ungroup
from workbench.surgery.rates.groups import all_groups
from workbench.surgery.rates.options import check_names
from workbench.surgery.rates.plain_code import groups_code
from workbench.surgery.rates.rules import SetRates
from workbench.surgery.rates.shares import groups_for
from workbench.surgery.report import Report
from workbench.training.gradual import awaited
from workbench.training.ignored_options import note_defaults


class RateMethods(Facade):
    def set_rates(
        self,
        lr: float | None = None,
        *,
        layer_decay: float | None = None,
        weight_decay: float | None = None,
        min_scale: float | None = None,
        decay_biases: bool | None = None,
        decay_norms: bool | None = None,
        decay_listed: bool | None = None,
        matcher: Matcher | str | None = None,
        target: Target | None = None,
        dry_run: bool = False,
        **options: Any,
    ) -> Report:
        """Set layer-wise LR decay and weight decay for `param_groups`. An option that is left out stays as it is.

        The head trains at `lr`, and each depth below at `layer_decay` times the next, but at no less than `min_scale`
        times `lr`. `weight_decay` spares biases and other vectors, norms, and what the model's `no_weight_decay()`
        lists, unless `decay_biases`, `decay_norms` or `decay_listed` is set. `matcher` gives depths in timm's form,
        and "auto" goes back to the model's own. `options` are the optimizer's, such as `betas`.

        With a `target`, the rule is for that part alone, whose last depth trains at `lr`.
        """
        settings = lr, layer_decay, weight_decay, min_scale, decay_biases, decay_norms, decay_listed, matcher
        edit = SetRates(*settings, target, options)
        self._check_options(options, target)
        return self._editor.apply(edit, dry_run=dry_run)

    def group(
        self,
        target: Target | None = None,
        *,
        name: str | None = None,
        lr: float | None = None,
        weight_decay: float | None = None,
        into: str | None = None,
        twin: bool = True,
        dry_run: bool = False,
        **options: Any,
    ) -> Report:
        """Give the target a group of its own, which wins over the rules, or move it `into` a group that exists.

        Unless `weight_decay` is given, parameters that the general weight decay spares go into `<name>_no_decay`.
        `options` are the optimizer's, such as `betas`.

        With no target, set values for the parameters of the named group, which keep them from then on. The twin of a
        hand-made group gets them too, apart from the weight decay, unless `twin=False`.
        """
        edit = PickGroup(target, name, lr, weight_decay, into, twin, options)
        self._check_options(options, target, name)
        if into is not None and target is not None:
            self._check_same_optimizer(target, into)
        return self._editor.apply(edit, dry_run=dry_run)

    def ungroup(self, name: str, *, dry_run: bool = False) -> Report:
        """Put a group that was picked or edited by hand back under the rules, or remove the rule of the named part."""
        return self._editor.apply(Ungroup(name), dry_run=dry_run)

    def param_groups(self, target: Target | None = None, *, exclude: Target | None = None) -> list[dict[str, Any]]:
        """Dicts with `params`, `name`, `lr` and `weight_decay`, which hold each trainable parameter exactly once.

        For one of several optimizers, `target` keeps only those parameters, and `exclude` gives the rest.
        """
        context = self._editor.context
        groups = groups_for(context, target, exclude, awaited(context))
        note_defaults(groups, context.tree(), context.rates)
        return groups

    def groups_code(self) -> str:
        """Python that sets the same frozen flags on `model` and defines the same `param_groups`, without this package.

        Its comments name what it does not repeat, such as frozen statistics.
        """
        context = self._editor.context
        return groups_code(context.tree(), context.rates)

    def _check_same_optimizer(self, target: Target, into: str) -> None:
        """Muon's rate would wreck a layer that stays with AdamW."""
        context, holders = self._editor.context, self._editor.optimizers.holders()
        groups = [each for each in all_groups(context.tree(), context.rates) if into in (each.name, each.within)]
        hosts = {holders[id(p)].label for each in groups for p in each.parameters.values() if id(p) in holders}
        moving = {
            name: holders[id(p)].label for name, p in context.select(target).parameters.items() if id(p) in holders
        }
        if hosts and (strangers := [name for name, label in moving.items() if label not in hosts]):
            raise WorkbenchError(
                f"{into!r} is a group of {' and '.join(sorted(hosts))}, but {moving[strangers[0]]} steps "
                f"{quoted(strangers)}, and a parameter stays with its optimizer. Give them a group of their own."
            )

    def _check_options(self, options: dict[str, Any], target: Target | None, name: str | None = None) -> None:
        """Against the attached optimizers that hold the parameters, or against all of them if none does yet."""
        if not options:
            return
        context, attached = self._editor.context, self._editor.optimizers
        named = [each for each in all_groups(context.tree(), context.rates) if target is None and each.name == name]
        parameters = (named[0] if named else context.select(target)).parameters.values()
        holders = dict.fromkeys(filter(None, map(attached.holders().get, map(id, parameters)))) or attached
        check_names(options, [follower.optimizer for follower in holders])
