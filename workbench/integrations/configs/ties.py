"""Shared tensors that a config no longer declares."""

import re

from torch import nn

from workbench.integrations.configs.fields import config_of, is_transformers
from workbench.model.structure.tree import Tree


def loses_ties(model: nn.Module) -> bool:
    """Whether transformers would leave a shared tensor out of the file, and not tie it again on loading.

    One field switches all the ties of a class. With a head of its own, BART thus loses those of its two embeddings.
    """
    for module in model.modules():
        declared, config = getattr(module, "_tied_weights_keys", None), config_of(module)
        if declared and is_transformers(config) and not getattr(config, "tie_word_embeddings", False):
            shared = (slot.name for slots in Tree(module).aliases.values() if len(slots) > 1 for slot in slots)
            if any(re.search(pattern, name) for name in shared for pattern in declared):
                return True
    return False
