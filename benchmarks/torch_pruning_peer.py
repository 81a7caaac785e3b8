"""Torch-Pruning, with the help that its README and examples ask for."""

import signal
from contextlib import contextmanager

import torch
import torch_pruning as tp
from torch import nn

from tests.zoo import call, outputs

HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "num_key_value_heads")
WIDTHS = ("all_head_size", "inner_dim", "attn_dim", "split_size")


@contextmanager
def patience(our_seconds):
    """On some models it does not finish. It gets 8 times the processor time that we took, and at least 3 s."""
    limit = max(3, 8 * our_seconds)

    def give_up(*_):
        raise TimeoutError(f"no result in {limit:.0f} s")

    signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, limit, 0.5)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def output_layers(model, inputs):
    """The last weight layer behind each output, which its documentation says to list in `ignored_layers`."""
    owners = {id(parameter): module for module in model.modules() for parameter in module.parameters(recurse=False)}
    found = []
    for output in outputs(call(model, inputs)):
        level, seen = [output.grad_fn], set()
        while level:
            weights = [node.variable for node in level if hasattr(node, "variable") and node.variable.ndim > 1]
            if weights:
                found += [module for module in model.modules() if getattr(module, "weight", None) is weights[0]]
                found.append(owners[id(weights[0])])
                break
            level = [
                n for node in level if node for n, _ in node.next_functions if n and n not in seen and not seen.add(n)
            ]
    heads = model.get_classifier() if hasattr(model, "get_classifier") else ()
    return found + list(heads if isinstance(heads, tuple) else [heads])


def attention_layers(model):
    """For each attention module, its projections into heads and how many heads each makes."""
    found = {}
    for module in model.modules():
        config = getattr(module, "config", None)
        projections = {
            name: child
            for name, child in module.named_children()
            if isinstance(child, nn.Linear) and name.removesuffix("_proj").removesuffix("_lin") in PROJECTIONS
        }
        count = next((getattr(o, n) for o in (module, config) for n in HEAD_COUNTS if hasattr(o, n)), None)
        if isinstance(module, nn.MultiheadAttention):
            found[module] = {module: count}
        elif projections and isinstance(count, int):
            shared = getattr(config, "num_key_value_heads", None) or count
            found[module] = {child: shared if name[0] in "kv" else count for name, child in projections.items()}
    return found


PROJECTIONS = {"q", "k", "v", "qkv", "kv", "query", "key", "value", "query_key_value"}


def prepare(model, inputs):
    """What a user would write by hand, so it is not timed."""
    return output_layers(model, inputs), attention_layers(model)


def prune(model, inputs, amount, prepared):
    ignored, attention = prepared
    pruner = tp.pruner.BasePruner(
        model,
        inputs,
        importance=tp.importance.GroupMagnitudeImportance(p=2),
        pruning_ratio=amount,
        ignored_layers=ignored,
        num_heads={layer: count for layers in attention.values() for layer, count in layers.items()},
        prune_num_heads=bool(attention),
        prune_head_dims=not attention,
        head_pruning_ratio=amount if attention else 0,
        forward_fn=call,
        output_transform=lambda output: sum(tensor.sum() for tensor in outputs(output)),
    )
    pruner.step()
    # Its examples then set the sizes that attention modules remember.
    for module, layers in attention.items():
        layer, before = next(iter(layers.items()))
        after = pruner.num_heads[layer]
        for name in HEAD_COUNTS + WIDTHS:
            if isinstance(value := vars(module).get(name), int) and module is not layer:
                setattr(module, name, value * after // before)
    if isinstance(getattr(model, "hidden_dim", None), int) and hasattr(model, "conv_proj"):
        model.hidden_dim = model.conv_proj.out_channels
    with torch.no_grad():
        return call(model.eval(), inputs)
