"""What an `adapter_config.json` says of each layer's update, and which of its variants are refused."""

import math
import re
from collections.abc import Mapping
from typing import Any

from workbench.base.errors import WorkbenchError
from workbench.base.patterns import REGEX_ERRORS

CONFIG, WEIGHTS, ROOT = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
VERSION = "0.22.0"  # whose conventions are written. Earlier ones added the update of attention's out_proj twice.

_UNDERSTOOD = {
    *("peft_type", "r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern", "bias"),
    *("fan_in_fan_out", "modules_to_save", "ensure_weight_tying", "init_lora_weights"),
    # They choose the layers, which the names of the tensors tell.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "target_parameters"),
    # They describe the adapter, or matter only to its initialization or beside a field that is refused.
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("runtime_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),
    *("megatron_core", "qalora_group_size"),
}
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "lora_bias": "a bias on the factor B",
    "layer_replication": "replicated layers",
    "trainable_token_indices": "trainable tokens",
    "megatron_config": "Megatron's parallel layers",
    "arrow_config": "Arrow routing",
}
# The others, such as PiSSA, take the first update out of the base weights, so the factors are for another base.
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_ADVICE = "Merge it with peft's merge_and_unload(), and load the merged weights."


class AdapterConfig:
    """Making one refuses whatever would have peft compute more than `weight + scale * B @ A`."""

    def __init__(self, fields: Mapping[str, Any], origin: str) -> None:
        self._fields, self._origin = {name: value for name, value in fields.items() if value is not None}, origin
        if (kind := self._fields.get("peft_type", "LORA")) != "LORA":
            raise self._refusal(f"is of peft_type {kind!r:.40}, and only LORA is supported. Load it with peft.")
        for name, value in self._fields.items():
            if name not in _UNDERSTOOD and value is not False and value not in ([], {}):
                what = f"{_VARIANTS[name]}, which is not supported" if name in _VARIANTS else "a field unknown here"
                raise self._refusal(f"sets {name}={value!r:.60}: {what}. {_ADVICE}")
        start = self._fields.get("init_lora_weights", True)
        if (start.lower() if isinstance(start, str) else start) not in _KEEP_THE_BASE:
            raise self._refusal(
                f"sets init_lora_weights={start!r:.40}, which is not supported: its factors may be for changed base "
                "weights. Have peft convert it, with save_pretrained(path_initial_model_for_weight_conversion=...), "
                "or merge it with merge_and_unload()."
            )
        for name in fields.keys() & {"r", "lora_alpha"}:  # null is no number to peft, and must not become the default
            self._number(name, fields[name])
        self.dropout = self._number("lora_dropout", self._fields.get("lora_dropout", 0.0), 0, 1)
        self.fan_in_fan_out = bool(self._fields.get("fan_in_fan_out"))
        self.keeps_ties = bool(self._fields.get("ensure_weight_tying"))
        self.trains_biases = self._fields.get("bias", "none") != "none"
        self.base = str(self._fields.get("base_model_name_or_path", ""))
        self.parameters = self._typed("target_parameters", list)
        version = str(self._fields.get("peft_version", "")).partition("@")[0]
        release = tuple(map(int, re.findall(r"\d{1,6}", version)[:3]))
        self.is_early = release < ((0, 21, 1) if "dev" in version else (0, 22))  # than VERSION
        self._saved_modules = self._typed("modules_to_save", list)

    def rank(self, path: str) -> float:
        return self._for_layer(path, "r", "rank_pattern")

    def scale(self, path: str, rank: int) -> float:
        times = 2 if self.is_early and path.endswith(".base_layer.out_proj") else 1  # peft still reads them so
        alpha = times * self._for_layer(path, "lora_alpha", "alpha_pattern")
        return alpha / (math.sqrt(rank) if self._fields.get("use_rslora") else rank)

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{each}") for each in self.parameters)

    def is_in_saved_module(self, name: str) -> bool:
        """Whether peft trains this tensor in a copy of its module."""
        return any(f".{module}." in f".{name}" for module in self._saved_modules)

    def _for_layer(self, path: str, field: str, patterns: str) -> float:
        """The first pattern that matches the end of the path decides. Attention's out_proj goes by the attention."""
        for pattern, value in self._typed(patterns, dict).items():
            try:
                if re.match(rf"(.*\.)?({pattern})$", path.partition(".base_layer")[0]):
                    return self._number(patterns, value)
            except REGEX_ERRORS as error:
                raise self._refusal(f"has {pattern!r:.60} in {patterns}, which is no regular expression.") from error
        return self._number(field, self._fields.get(field, 8))  # peft's default for both

    def _typed(self, field: str, kind: type) -> Any:
        if not isinstance(value := self._fields.get(field, kind()), kind):
            raise self._refusal(f"sets {field}={value!r:.60}, where a {kind.__name__} is needed.")
        return value

    def _number(self, field: str, value: Any, low: float = -1e30, high: float = 1e30) -> float:
        if type(value) not in (int, float) or not low <= value <= high:
            raise self._refusal(f"has {value!r:.60} in {field}, which is not a number in its range.")
        return float(value)

    def _refusal(self, problem: str) -> WorkbenchError:
        return WorkbenchError(f"The adapter '{self._origin}' {problem}")
