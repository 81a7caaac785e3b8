"""Whether `save_pretrained` and `from_pretrained` bring the edited model back: yes, no, or could not tell."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from workbench.base.errors import describe_error, quoted
from workbench.integrations.configs.building import Architecture, build, reloaded_config
from workbench.integrations.configs.fields import config_of, configured, fields
from workbench.integrations.configs.outputs import can_compare, gives_same_output
from workbench.model.running.context import ModelContext
from workbench.model.running.probing import with_inputs
from workbench.model.structure.tree import Layer, join

ALTERNATIVES = (
    "wb.save_pretrained(), which pads uneven widths and restores factorized and folded layers, or wb.save() and "
    "workbench.restore(), which keep any edit"
)


@dataclass(frozen=True)
class Verdict:
    path: str  # of the layer that holds the config
    obstacle: str = ""  # why the config does not describe the model
    doubt: str = ""  # why that could not be told
    names: tuple[str, ...] = ()  # the layers, tensors and attributes that differ
    compared_outputs: bool = False
    has_adapters: bool = False
    compared_layers: bool = False  # in full, and not only their shapes

    @property
    def fits(self) -> bool:
        return not self.obstacle and not self.doubt

    def note(self, values: Mapping[str, Mapping[str, Any]] | None = None) -> str:
        """For a report. `values` are the fields that the edit has set."""
        config = f"config of {self.path!r}" if self.path else "config"
        if self.obstacle:
            outcome = f"After its own save_pretrained, from_pretrained will not load it. Use {ALTERNATIVES}."
            return f"The {config} cannot describe this model: {self.obstacle}. {outcome}"
        if self.doubt:
            outcome = "wb.save_pretrained() loads what it writes to find out, and wb.save() keeps any edit."
            return f"Could not tell whether from_pretrained loads this model from the {config}: {self.doubt}. {outcome}"
        changed = ", ".join(f"{name}={_short(value)}" for name, value in (values or {}).get(self.path, {}).items())
        state = f"The {config} {f'now has {changed}' if changed else 'still fits'}"
        if not self.compared_outputs:
            return (
                f"{state}, and builds these layers and shapes. That from_pretrained also gives the same output was not "
                "checked: that needs example inputs, and whole weights in memory."
            )
        once = ", once merge_and_unload() has taken off peft's adapters" if self.has_adapters else ""
        return f"{state}, so plain from_pretrained loads this model{once}."


def _short(value: object) -> str:
    return text if len(text := str(value)) <= 80 else f"{text[:80]}…"


def verdicts(
    context: ModelContext, layers: Iterable[Layer] | None = None, known: Iterable[Verdict] = ()
) -> list[Verdict]:
    """One for each configured layer, or for each of these, from the model and the config as they are now.

    What the `known` verdicts have compared, on that same model and config, is not compared again.
    """
    by_path = {verdict.path: verdict for verdict in known}
    layers = configured(context.tree()) if layers is None else layers
    return [judge(layer, {}, context, known=by_path.get(layer.path)) for layer in layers]


def rejected(layer: Layer, error: BaseException) -> Verdict:
    return Verdict(layer.path, f"it rejects the new sizes ({describe_error(error.__cause__ or error)})")


def unbuildable(layer: Layer, error: BaseException) -> Verdict:
    return Verdict(layer.path, doubt=f"building the model from it alone fails ({describe_error(error)})")


def judge(
    layer: Layer,
    values: Mapping[str, Any],
    context: ModelContext,
    *,
    layers_fit: bool = False,
    known: Verdict | None = None,
) -> Verdict:
    """On the config with these values. `layers_fit` is for a caller that has compared the layers itself."""
    if known and known.compared_layers:
        return known
    model, verdict = layer.module, Verdict(layer.path, compared_layers=not layers_fit)
    if fields(config_of(model)).get("quantization_config") is not None:
        return Verdict(layer.path, doubt="loading quantizes the layers that it builds")
    try:
        config = reloaded_config(model, values)
    except Exception as error:
        return rejected(layer, error)
    ours = Architecture(model)
    has_values = can_compare(ours)
    try:
        built = Architecture(build(model, config, buffers=has_values))
    except Exception as error:
        return unbuildable(layer, error)
    if differences := ours.resized(built) if layers_fit else ours.differences(built):
        names = tuple(join(layer.path, name) for name in differences)
        return replace(verdict, obstacle=f"the model that it builds differs in {quoted(names, 3)}", names=names)
    if known and known.fits and known.compared_outputs:
        return known
    if not has_values or (runnable := with_inputs(context)) is None:
        return verdict
    try:
        same = gives_same_output(runnable, ours, built)
    except Exception as error:
        return replace(verdict, doubt=f"comparing the outputs fails ({describe_error(error)})")
    obstacle = "" if same else "the model that it builds gives another output from the same weights"
    return replace(verdict, obstacle=obstacle, compared_outputs=True, has_adapters=bool(ours.adapted))
