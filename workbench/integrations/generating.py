"""Whether a model of transformers generates the same with its KV cache as without."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from workbench.integrations.configs.building import quietly
from workbench.integrations.configs.fields import configured
from workbench.model.running.observing import observing
from workbench.model.running.quick_products import quick_products
from workbench.model.structure.tree import Tree, device_of
from workbench.tensors.chunks import has_values
from workbench.tensors.comparing import relative_error

_PROMPT_LENGTH = 3
_QUANTIZED = re.compile(r"quant|bitsandbytes|torchao", re.I)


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


def cache_error(model: Any, prompt: dict[str, Tensor]) -> float:
    """How far the KV cache moves the logits of two tokens, the fewest that read it. Raises what `generate` does."""
    expected = _logits(model, prompt, use_cache=False)
    if not expected.isfinite().all():
        raise ValueError("the logits are not finite")
    return relative_error(_logits(model, prompt, use_cache=True), expected) if uses_cache(model) else 0.0


def rounding_error(model: nn.Module) -> float:
    """The largest `cache_error` that rounding explains."""
    kinds = {type(each) for each in (*model.modules(), *model.parameters())}
    if any(_QUANTIZED.search(f"{kind.__module__}.{kind.__name__}") for kind in kinds):
        return 0.25  # the scale of an activation depends on the other tokens
    is_half = (each.element_size() < 4 or torch.is_autocast_enabled(each.device.type) for each in model.parameters())
    return 0.04 if any(is_half) else 0.005  # the latter allows for TF32


def _logits(model: Any, prompt: dict[str, Tensor], *, use_cache: bool) -> Tensor:
    from transformers import GenerationMixin

    def same_token(scores_for: Tensor, scores: Tensor) -> Tensor:  # a near tie must not send the two ways apart
        forced = torch.full_like(scores, -torch.inf)
        forced[:, scores.shape[1] // 2] = 0
        return forced

    options: dict[str, Any] = {
        "max_new_tokens": 2,
        "eos_token_id": None,
        "do_sample": False,
        "num_beams": 1,
        "num_return_sequences": 1,
    }
    options |= {"output_logits": True, "return_dict_in_generate": True, "logits_processor": [same_token]}
    with quick_products(model), observing(model), quietly():
        # Not the model's own, which may decode in windows or detect a language first.
        result: Any = GenerationMixin.generate(model, **prompt, **options, use_cache=use_cache)
    return torch.stack(result.logits).nan_to_num(torch.nan, torch.inf, 0)  # some models ban tokens with -inf
