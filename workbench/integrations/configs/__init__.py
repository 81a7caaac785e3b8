"""The one service that keeps other libraries' configs true of an edited model, and says when it cannot.

Names only suggest fields. A value is chosen by building the model from the config, on the meta device, and comparing.
"""

from workbench.integrations.configs.depth import follow_block, plain_config_values, plan_depth
from workbench.integrations.configs.experts import field_aliases, plan_expert_count
from workbench.integrations.configs.fields import config_for, configured, owners, set_values, shared_configs
from workbench.integrations.configs.json_files import (
    follow_in_generation_json,
    follow_in_json,
    model_from_json,
    set_json_dtype,
)
from workbench.integrations.configs.recorded import numbers_to_record, replay, sizes_to_record
from workbench.integrations.configs.search import ConfigUpdate
from workbench.integrations.configs.sizes import drop_tokens, follow_size, set_count, untie_embeddings
from workbench.integrations.configs.timm_layers import declared_layers
from workbench.integrations.configs.token_ids import renumber_tokens, token_settings
from workbench.integrations.configs.verdicts import Verdict, verdicts
from workbench.integrations.configs.widths import plan_widths

__all__ = [
    "ConfigUpdate",
    "Verdict",
    "config_for",
    "configured",
    "declared_layers",
    "drop_tokens",
    "field_aliases",
    "follow_block",
    "follow_in_generation_json",
    "follow_in_json",
    "follow_size",
    "model_from_json",
    "numbers_to_record",
    "owners",
    "plain_config_values",
    "plan_depth",
    "plan_expert_count",
    "plan_widths",
    "renumber_tokens",
    "replay",
    "set_count",
    "set_json_dtype",
    "set_values",
    "shared_configs",
    "sizes_to_record",
    "token_settings",
    "untie_embeddings",
    "verdicts",
]
