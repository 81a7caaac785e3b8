"""The order of the rows in a fused projection, such as q, k and v in one matrix.

Neither its name nor its shape says: `query_key_value` is interleaved by head in GPT-NeoX, and not in Falcon-7B. Every
known order is some number of equal groups, each with its rows of q, then of k, then of v.
"""

from collections.abc import Callable, Mapping
from typing import Any

from workbench.model.structure.tree import Tree, qualified_name

ConfigFields = Mapping[str, Any]
_QKV = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q_lin", "k_lin", "v_lin"),
    ("to_q", "to_k", "to_v"),
    ("q", "k", "v"),
)
# For the name of a fused layer, the names that its parts may have as separate layers.
PARTS: dict[str, tuple[tuple[str, ...], ...]] = {
    **dict.fromkeys(("qkv", "qkv_proj", "query_key_value", "Wqkv", "c_attn", "in_proj"), _QKV),
    "gate_up_proj": (("gate_proj", "up_proj"),),
}


def _falcon(config: ConfigFields) -> Any:
    if config.get("new_decoder_architecture"):
        return config.get("num_kv_heads")
    return 1 if config.get("multi_query", True) else config.get("num_attention_heads")


# By transformers' `model_type`: the fused layers, and their number of groups.
_ORDERS: dict[str, tuple[tuple[str, ...], Callable[[ConfigFields], Any]]] = {
    "phi3": (("qkv_proj", "gate_up_proj"), lambda config: 1),
    **dict.fromkeys(("glm", "glm4"), (("gate_up_proj",), lambda config: 1)),
    **dict.fromkeys(("mpt", "modernbert", "dbrx"), (("Wqkv",), lambda config: 1)),
    **dict.fromkeys(("gpt_neox", "persimmon"), (("query_key_value",), lambda c: c.get("num_attention_heads"))),
    "bloom": (("query_key_value",), lambda config: config.get("n_head")),
    "falcon": (("query_key_value",), _falcon),
    "gpt_bigcode": (("c_attn",), lambda config: 1 if config.get("multi_query", True) else config.get("n_head")),
}


def split_name(name: str) -> tuple[str, str, str]:
    """The attention's path, the projection's name, and "weight" or "bias"."""
    rest, _, leaf = name.replace("in_proj_", "in_proj.").rpartition(".")  # nn.MultiheadAttention has no such layer
    parent, _, layer = rest.rpartition(".")
    return parent, layer, leaf


def groups_by_config(name: str, config: ConfigFields) -> int | None:
    """The number of groups in this fused tensor, or None if nothing settles its order."""
    if name.rpartition(".")[2] in ("in_proj_weight", "in_proj_bias"):
        return 1
    layers, count = _ORDERS.get(str(config.get("model_type")), ((), None))
    groups = count(config) if count and split_name(name)[1] in layers else None
    return groups if isinstance(groups, int) and groups > 0 else None


def groups_in_model(name: str, tree: Tree) -> int | None:
    if (attention := tree.layers.get(split_name(name)[0])) is None:
        return None
    if qualified_name(type(attention.module)) == "timm.layers.attention.Attention":
        return 1
    # Only the library's own code is known to follow its config.
    if type(attention.module).__module__.startswith("transformers.models."):
        for layer in (attention, *attention.ancestors()):
            config: Any = vars(layer.module).get("config")
            if hasattr(config, "to_dict"):
                return groups_by_config(name, config.to_dict())
    return groups_by_config(name, {})
