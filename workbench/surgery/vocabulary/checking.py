"""The check of a trim: the model, fed by the new tokenizer, computes what it did when fed by the old."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.base.errors import WorkbenchError, describe_error
from workbench.base.formatting import counted, percent
from workbench.integrations.tokenizing.source import encode_with
from workbench.model.running.context import ModelContext
from workbench.model.running.example import Example, output_tensors
from workbench.model.running.observing import observing
from workbench.model.running.renumbering import Renumbering, id_tensors, map_ids
from workbench.model.structure.tree import unwrap
from workbench.surgery.vocabulary.planning import TrimPlan
from workbench.surgery.vocabulary.tables import is_hidden_width
from workbench.tensors.chunks import has_values
from workbench.tensors.comparing import relative_error, tolerance

_TEXTS, _LENGTH = 8, 64  # the model runs on this many texts, cut to this many tokens
_ON_TEXT, _ON_SAMPLE = "text", "a sample of the kept tokens"


class _Comparison(NamedTuple):
    what: str
    example: Example  # with the new ids
    expected: list[Tensor]


class TrimCheck:
    """Make it before the cut, and call `after` then."""

    def __init__(self, context: ModelContext, plan: TrimPlan, step: Renumbering, *, is_only_vocabulary: bool) -> None:
        self._context, self._plan, self._step = context, plan, step
        self._wants_scores_cut = is_only_vocabulary and not is_hidden_width(plan.tables.tree, step.size)
        self._encoded = encode_with(step.tokenizer, plan.texts) if plan.texts else []
        new_ids = step.new_ids.tolist()
        for text, old, new in zip(plan.texts, plan.encoded, self._encoded, strict=True):
            if [new_ids[index] for index in old] != new:
                raise WorkbenchError(f"The trimmed tokenizer would split {text!r:.80} otherwise. Nothing was changed.")
        self._has_head, self._problem = plan.tables.has_head, "tensors on the meta device have no values"
        self._comparisons = list(self._record()) if all(map(has_values, context.model.parameters())) else []

    def _record(self) -> Iterator[_Comparison]:
        if (example := self._context.example) is not None:
            if example.forward is not None and not id_tensors(example.inputs, self._step.inputs):
                raise WorkbenchError(
                    "The example inputs hold no token ids, so their forward= would go on feeding the model the old "
                    "ones. First give it encoded inputs, or none, with wb.set_inputs(). Nothing was changed."
                )
            new = Example(self._step.batch(example.inputs), example.forward)
            yield from self._run_before("the example inputs", example, new)
        form = None
        for what, old_ids, new_ids in self._sequences():
            olds, news = self._forms(old_ids, None), self._forms(new_ids, self._step)
            for number in range(len(olds)) if form is None else [form]:
                if found := self._run_before(what, olds[number], news[number]):
                    form = number
                    yield from found
                    break

    def _sequences(self) -> Iterator[tuple[str, list[int], list[int]]]:
        pairs = [pair for pair in zip(self._plan.encoded, self._encoded, strict=True) if pair[0]]
        limits = [getattr(each, "max_position_embeddings", None) for each in self._plan.tables.configs]
        length = min([_LENGTH, *(limit // 2 for limit in limits if type(limit) is int and limit > 1)])
        for old, new in pairs[:: -(-len(pairs) // _TEXTS) or 1]:
            yield _ON_TEXT, old[:length], new[:length]
        # Code that knows a token by its number shows at the lowest ids, or at the highest.
        kept = self._step.kept.tolist()
        new = sorted({*range(len(kept))[:4], *range(len(kept))[-4:]})
        yield _ON_SAMPLE, [kept[index] for index in new], new

    def _forms(self, ids: list[int], step: Renumbering | None) -> list[Example]:
        """The ways in which a model may take a sequence. The last keeps all else of the example inputs."""
        row = torch.tensor([ids], device="cpu")
        forms = [Example({"input_ids": row}), Example({"input_ids": row, "decoder_input_ids": row}), Example(row)]
        if (example := self._context.example) is None:
            return forms
        if "decoder_input_ids" not in self._step.inputs or "input_ids" not in self._step.inputs:
            forms = []  # one side has a vocabulary of its own
        named = torch.tensor(sorted(self._plan.tables.needed_ids()), dtype=torch.long, device="cpu")

        def filled(old: Tensor) -> Tensor:
            text = row.new_tensor(list(itertools.islice(itertools.cycle(ids), old.numel()))).view(old.shape)
            stays = torch.isin(old.cpu().long(), named) | (old.cpu() < 0)  # as the places of an image must
            return (step.ids(old) if step else old).cpu().long().where(stays, text).to(old.dtype)

        return [*forms[:2], Example(map_ids(filled, example.inputs, self._step.inputs), example.forward)]

    def _run_before(self, what: str, old: Example, new: Example) -> list[_Comparison]:
        try:
            outputs = self._outputs(old)
        except Exception as error:
            self._problem = f"the model does not run on token ids alone ({describe_error(error)})"
            return []
        self._problem = "the model gives no floating-point tensor"
        return [_Comparison(what, new, outputs)] if outputs else []

    def _outputs(self, example: Example) -> list[Tensor]:
        """What each head reads, and the model's outputs. A loss over fewer tokens is another loss."""
        found: list[Tensor] = []
        with observing(self._context.model):
            for layer in self._plan.tables.layers:
                layer.module.register_forward_pre_hook(lambda _, args: found.extend(output_tensors(args[:1])))
            outputs = output_tensors(example.call(unwrap(self._context.model)))
        return [each for each in found + outputs if each.is_floating_point() and (each.ndim or not self._has_head)]

    def after(self) -> str:
        """Raises if the model now computes something else. Otherwise, says what was compared."""
        pieces = f"The {counted(len(self._encoded), 'text')} split as before. " if self._encoded else ""
        if not self._comparisons:
            return f"{pieces}The model's output was not compared with that before: {self._problem}."
        largest, uncut = 0.0, []
        for what, example, expected in self._comparisons:
            try:
                outputs = self._outputs(example)
                error = max(self._error(new, old) for new, old in zip(outputs, expected, strict=True))
            except Exception as cause:
                raise WorkbenchError(
                    f"After the trim the model would fail ({describe_error(cause)}). Nothing was changed."
                ) from cause
            if error > tolerance([each.dtype for each in expected], expected):
                raise WorkbenchError(
                    f"The trim would change the output by {percent(min(error, 1e4), 2)} on {what}. The model has "
                    "another table of tokens, or knows a token by its number, as in `ids == 9`. A token keeps its "
                    "number if all lower ids stay too: add them with ids=range(10). Nothing was changed."
                )
            largest = max(largest, error)
            uncut.append(any(each.shape[-1:] == (self._step.size,) for each in outputs))
        if self._wants_scores_cut and all(uncut):
            raise WorkbenchError(
                f"The model would still give {self._step.size:,} scores, in the order of the old ids. Only a head that "
                "is a linear layer, or shares the embedding's weight, can be cut. Nothing was changed."
            )
        names = [each.what for each in self._comparisons]
        texts = [f"the start of {counted(names.count(_ON_TEXT), 'text')}"] * (_ON_TEXT in names)
        *first, last = [*texts, *(name for name in names if name != _ON_TEXT)]
        subject = "Hidden states and the kept tokens' logits" if self._has_head else "The outputs"
        outcome = f"differ by {largest:.0e}" if largest else "are identical"
        return f"{pieces}{subject} {outcome} on {', '.join(first)}{' and ' * bool(first)}{last}."

    def _error(self, new: Tensor, old: Tensor) -> float:
        axes = [axis for axis in range(old.ndim) if old.shape[axis] == self._step.size != new.shape[axis]]
        if len(axes) != 1:
            return relative_error(new, old)
        old = old.index_select(axes[0], self._step.kept.to(old.device))
        # Probabilities and their logarithms are normalized over fewer tokens now.
        return min(relative_error(new, each) for each in (old, old.log_softmax(axes[0]), old / old.sum(axes[0], True)))
