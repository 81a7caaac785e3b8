"""The difference between two checkpoints as a LoRA adapter, by SVD, one tensor at a time."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from workbench.base import arguments
from workbench.base.errors import WorkbenchError, quoted
from workbench.base.files import PathLike
from workbench.base.progress import progress
from workbench.checkpoints.adapter_config import ROOT
from workbench.checkpoints.companions.adapters import LORA
from workbench.checkpoints.compare import pair_tensors
from workbench.checkpoints.delta import measure_delta
from workbench.checkpoints.key_conversions import in_module_layout
from workbench.checkpoints.ordering import depth_guess
from workbench.checkpoints.peft.reading import is_adapter
from workbench.checkpoints.peft.updates import Update, takes_transposed
from workbench.checkpoints.peft.writing import adapter_rule, peft_adapts, write_adapter
from workbench.checkpoints.reader import CheckpointReader, Source, read_checkpoint, weights_for
from workbench.checkpoints.stored import CHUNK, Shape, StoredTensor, in_memory
from workbench.integrations import configs
from workbench.model.structure import kinds
from workbench.model.structure.tree import Tree
from workbench.model.structure.weights import Weights
from workbench.tensors.casting import arithmetic_dtype

_EXACT_UP_TO = 4  # times the ranks that are wanted. A larger matrix gets the randomized SVD.
_OVERSAMPLING, _POWER_ITERATIONS = 16, 4
_EMBEDDING_WORDS = ("emb", "wte", "wpe", "shared")


class Spectrum(NamedTuple):
    """Of one weight's change. `kept[r - 1]` is the part of its squared norm, `energy`, that rank r holds."""

    experts: int  # 1 for a plain weight
    shape: Shape
    energy: float
    relative: float
    kept: list[float]

    def kept_at(self, rank: int) -> float:
        return self.kept[min(rank, len(self.kept)) - 1]

    def parameters_at(self, rank: int) -> int:
        return self.experts * min(rank, *self.shape) * sum(self.shape)


@dataclasses.dataclass(repr=False)
class Extraction:
    """`whole` names the changed tensors that are stored in full, and `nbytes` is the size of the file."""

    folder: str | None
    rank: int
    spectra: dict[str, Spectrum]
    whole: list[str]
    notes: list[str]
    nbytes: int
    dry_run: bool


def extract(
    base: Source,
    tuned: Source,
    folder: PathLike | None,
    rank: int,
    model: nn.Module | None,
    overwrite: bool,
    dry_run: bool,
) -> Extraction:
    rank, dry_run = arguments.whole_number("rank", rank, low=1), arguments.flag("dry_run", dry_run)
    sides = read_checkpoint(base), read_checkpoint(tuned)
    for side in filter(is_adapter, sides):
        raise WorkbenchError(f"'{side.name}' is an adapter. extract_lora takes two whole checkpoints.")
    rule = None if folder is None else adapter_rule(folder, overwrite, [*sides[0].files, *sides[1].files])
    tree, notes = _model_of(sides, model), list[str]()
    pairs, weights = _paired(sides, tree, notes), Weights(tree) if tree else None
    updates, spectra, whole = dict[str, Update](), dict[str, Spectrum](), dict[str, StoredTensor]()
    names_of = Counter(after.view for _, after in pairs.values())  # what is tied may be an embedding
    with progress("Extracting", sum(after.nbytes for _, after in pairs.values()), unit="B") as advance:
        for name, (before, after) in pairs.items():
            for side, tensor in zip(sides, (before, after), strict=True):
                if tensor is not None and tensor.problem:
                    raise WorkbenchError(f"Cannot read {name!r} of '{side.name}': {tensor.problem}.")
            delta = measure_delta(before, after) if before is not None and before.shape == after.shape else None
            places = _adaptable(name, after, weights) if tree or names_of[after.view] == 1 else {}
            if delta is not None and not delta.differing:
                pass
            elif delta is None or before is None or not places or not delta.step_squared:
                if delta.newly_nonfinite if delta else not all(each.isfinite().all() for each in after.chunks()):
                    raise _not_finite(name, sides[1])
                whole[name] = after
            elif not places.keys() <= updates.keys():  # or else it is tied to one that is done
                is_stack = name in places
                shape = after.shape if is_stack else (1, after.shape[0], after.numel // after.shape[0])
                parts = [_factors(matrix, rank) for matrix in _change(name, before, after, sides).view(shape)]
                left, right, kept = map(torch.stack, zip(*parts, strict=True))
                spectra[name] = Spectrum(shape[0], shape[1:], delta.step_squared, delta.relative, kept.sum(0).tolist())
                if is_stack:
                    updates[name] = Update(in_memory(right), in_memory(left), 1.0, is_stack=True)
                else:
                    updates |= {path: _update(left[0], right[0], after, module) for path, module in places.items()}
            advance(after.nbytes)
    if not updates:
        differing = f"Only {quoted(whole)} differs, which LoRA cannot adapt" if whole else "They are the same"
        raise WorkbenchError(f"There is no adapter between '{sides[0].name}' and '{sides[1].name}'. {differing}.")
    if resized := [name for name in whole if (old := pairs[name][0]) is None or old.shape != whole[name].shape]:
        notes.append(f"New or of another shape, so the model needs that shape before loading: {quoted(resized)}.")
    if tree is None:
        notes.append(
            "The files do not say what the layers are. load_adapter works that out from its model, while peft needs "
            "each to be a Linear or an ungrouped convolution. Pass model= to be sure of that."
        )
    else:  # peft trains whole modules, so their unchanged tensors come along
        paths = {tree.tensors[name].path for name in whole if name in tree.tensors} - updates.keys()
        leaves = (tree.layers[path] for path in paths if not tree.layers[path].children)
        spare = pairs.keys() - updates.keys()
        whole |= {slot.name: pairs[slot.name][1] for each in leaves for slot in each.tensors if slot.name in spare}
    size = sum(each.nbytes for each in (*whole.values(), *(x for update in updates.values() for x in update[:2])))
    if folder is not None and rule is not None and not dry_run:
        origin = sides[0].name.removeprefix("hf://") if sides[0].files else None
        size = write_adapter(folder, rule, updates, whole, tree, trained=whole, base=origin)
    return Extraction(
        None if folder is None else str(folder), rank, spectra, list(whole), notes, size, dry_run or folder is None
    )


def _model_of(sides: tuple[CheckpointReader, ...], model: nn.Module | None) -> Tree | None:
    if model is not None:
        return Tree(model)
    for side in reversed(sides):
        if isinstance(root := side._contents.root, nn.Module) and all(group.kind != LORA for group in side._groups):
            return Tree(root)
        with suppress(WorkbenchError):
            return Tree(configs.model_from_json(side._side_config("config.json")))
    return None


def _paired(
    sides: tuple[CheckpointReader, ...], tree: Tree | None, notes: list[str]
) -> dict[str, tuple[StoredTensor | None, StoredTensor]]:
    """Each tensor of the tuned model with the base's, under the model's name for it, or else the base's."""
    known: Mapping[str, object] = tree.tensors if tree else {}
    decoded = {name for group in sides[0]._groups if group.is_quantized or group.kind == LORA for name in group.parts}
    held = known or [name for name in sides[0] if name not in decoded]  # such as the parts of a weight norm
    old, new = ({n.removeprefix(ROOT): t for n, t in weights_for(side, held).tensors.items()} for side in sides)
    if tree is not None:
        old, new = (in_module_layout(tree, tensors).tensors for tensors in (old, new))
    partners = pair_tensors(old, new, {name: name for name in old})
    origins = {after: before for before, after in partners.items()}
    if not any(old[before].shape == new[after].shape for before, after in partners.items()):
        raise WorkbenchError(f"'{sides[0].name}' and '{sides[1].name}' have no tensor of the same name and shape.")
    pairs = {
        name if name in known else origins.get(name, name): (old[origins[name]] if name in origins else None, new[name])
        for name in sorted(new, key=depth_guess)
    }
    if tree is not None and pairs.keys().isdisjoint(known):
        raise WorkbenchError(f"The model has none of the checkpoints' tensors, such as {quoted(pairs, 2)}.")
    present = {id(tree.tensors[name].tensor) for name in pairs if name in known} if tree else set()
    gone = [n for n in old if n not in partners and not (tree and n in known and id(tree.tensors[n].tensor) in present)]
    if gone:
        notes.append(f"Only in the base, and an adapter cannot remove them: {quoted(gone)}.")
    return pairs


def _adaptable(name: str, tensor: StoredTensor, weights: Weights | None) -> dict[str, nn.Module | None]:
    """Every layer that uses this weight, if LoRA can go on them all. A stack of experts stands for itself."""
    if len(tensor.shape) < 2 or not tensor.dtype.is_floating_point:
        return {}
    if weights is None:  # what may be an embedding or a depthwise convolution is safe when it is stored whole
        path, _, key = name.rpartition(".")
        is_doubtful = any(word in path.rpartition(".")[2].lower() for word in _EMBEDDING_WORDS) or tensor.shape[1] == 1
        return {path: None} if path and key == "weight" and not is_doubtful else {}
    tree = weights.tree
    slots = tree.aliases[id(tree.tensors[name].tensor)] if name in tree.tensors else []
    if len(slots) == 1 and slots[0].path and len(tensor.shape) == 3 and weights[name].role == "experts":
        return {name: None}
    fits = all(
        peft_adapts(tree.layers[slot.path], slot.key) and len(tree.places[id(slot.module)]) == 1 for slot in slots
    )
    return {slot.path: slot.module for slot in slots} if fits else {}


def _not_finite(name: str, side: CheckpointReader) -> WorkbenchError:
    return WorkbenchError(f"{name!r} of '{side.name}' has NaN or infinite values. Nothing was written.")


def _change(name: str, before: StoredTensor, after: StoredTensor, sides: tuple[CheckpointReader, ...]) -> Tensor:
    """Flat. Only it is held whole."""
    change = torch.zeros(after.numel, dtype=arithmetic_dtype(after.dtype), device="cpu")
    for side, tensor, sign in zip(sides, (before, after), (-1, 1), strict=True):
        for part, chunk in zip(change.split(CHUNK), tensor.chunks(), strict=True):
            if not chunk.isfinite().all():
                raise _not_finite(name, side)
            part.add_(chunk, alpha=sign)
    return change


def _factors(change: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """The two factors, and the squared norm that each rank keeps, up to well past `rank`.

    A large matrix is first projected on a subspace (Halko et al., 2011). The figures are still those of the factors,
    since they are an orthogonal projection of the change.
    """
    most, basis = max(4 * rank, 64), None
    if min(change.shape) > _EXACT_UP_TO * most:
        draws = torch.Generator().manual_seed(0)
        right = torch.randn(change.shape[1], most + _OVERSAMPLING, generator=draws, dtype=change.dtype, device="cpu")
        basis = torch.linalg.qr(change @ right).Q
        for _ in range(_POWER_ITERATIONS):
            basis = torch.linalg.qr(change @ torch.linalg.qr(change.T @ basis).Q).Q
    u, values, vh = torch.linalg.svd(change if basis is None else basis.T @ change, full_matrices=False)
    root = values[:rank].sqrt()
    left = (u[:, :rank] if basis is None else basis @ u[:, :rank]) * root
    return left, root[:, None] * vh[:rank], values[:most].double().square().cumsum(0)


def _update(left: Tensor, right: Tensor, weight: StoredTensor, module: nn.Module | None) -> Update:
    if module is not None and takes_transposed(module):
        a, b = left.T, right.T
    else:
        a, b = right.reshape(-1, *weight.shape[1:]), left.reshape(*left.shape, *[1] * (len(weight.shape) - 2))
    embeds = module is not None and kinds.is_embedding(module)
    return Update(in_memory(a.contiguous()), in_memory(b.contiguous()), 1.0, embeds)
