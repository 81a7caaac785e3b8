"""Whether a model of transformers generates the same with its KV cache as without."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from workbench.base.formatting import percent
from workbench.integrations.configs.building import quietly
from workbench.integrations.configs.fields import configured
from workbench.model.running.observing import observing
from workbench.model.structure.tree import Tree, device_of
from workbench.tensors.chunks import has_values
from workbench.tensors.comparing import relative_error

_PROMPT_LENGTH = 3
_SAME = 5e-3  # TF32 included
_SAME_ROUNDED = 0.25  # in half precision, or where activations are quantised, which depends on the other tokens
_ROUNDS = re.compile(r"quant|bitsandbytes|torchao", re.I)


class CacheMismatchError(Exception):
    """The logits depend on whether the KV cache is used."""


def generators(tree: Tree) -> list[nn.Module]:
    models: list[Any] = [layer.module for layer in configured(tree)]
    able = [model for model in models if hasattr(type(model), "can_generate") and model.can_generate()]
    return [model for model in able if all(map(has_values, model.parameters()))]


def prompt_for(model: Any, inputs: Any) -> dict[str, Tensor] | None:
    """A few tokens. A model that starts from sound or an image gets the first of the example's, if it has one."""
    name, device = model.main_input_name, device_of(model)
    if name == "input_ids":
        size = getattr(model.config.get_text_config(), "vocab_size", 0)
        ids = torch.arange(_PROMPT_LENGTH, device=device)[None] + size // 2
        return {name: ids, "attention_mask": torch.ones_like(ids)} if size > 2 * _PROMPT_LENGTH else None
    given = inputs.get(name) if isinstance(inputs, Mapping) else inputs[0] if isinstance(inputs, tuple) else inputs
    return {name: given[:1].to(device)} if isinstance(given, Tensor) else None


def uses_cache(model: Any) -> bool:
    return getattr(model.generation_config, "use_cache", None) is not False


def check_generation(model: Any, prompt: dict[str, Tensor]) -> None:
    """Generate two tokens each way, which is the fewest that read the cache. Raises what `generate` does."""
    expected = _logits(model, prompt, use_cache=False)
    if not uses_cache(model):
        return
    error = relative_error(_logits(model, prompt, use_cache=True), expected)
    kinds = {type(each) for each in (*model.modules(), *model.parameters())}
    rounds = any(_ROUNDS.search(f"{kind.__module__}.{kind.__name__}") for kind in kinds)
    rounds |= torch.is_autocast_enabled(expected.device.type) or any(p.element_size() < 4 for p in model.parameters())
    if not error <= (_SAME_ROUNDED if rounds else _SAME):
        raise CacheMismatchError(
            f"the logits differ by {percent(error, 1)} with the KV cache. "
            "To generate without one, set model.generation_config.use_cache = False"
        )


def _logits(model: Any, prompt: dict[str, Tensor], *, use_cache: bool) -> Tensor:
    from transformers import GenerationMixin

    def same_token(scores_for: Tensor, scores: Tensor) -> Tensor:  # a near tie must not send the two ways apart
        forced = torch.full_like(scores, -torch.inf)
        forced[:, scores.shape[1] // 2] = 0
        return forced

    options = {"max_new_tokens": 2, "eos_token_id": None, "do_sample": False, "num_beams": 1, "num_return_sequences": 1}
    options |= {"output_logits": True, "return_dict_in_generate": True, "logits_processor": [same_token]}
    with observing(model), quietly():
        # Not the model's own, which may decode in windows or detect a language first.
        result: Any = GenerationMixin.generate(model, **prompt, **options, use_cache=use_cache)  # type: ignore[arg-type]
    return torch.stack(result.logits).nan_to_num(neginf=0)
