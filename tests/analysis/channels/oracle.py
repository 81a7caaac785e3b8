"""The slow, obvious way to say what a cut must equal. It shares no code with the package's own check."""

import copy

import torch

from tests.zoo import call, outputs


def zeroed(original, kept):
    """A copy of the model with zeros at every index of every parameter that the cut removed.

    Zeros under a norm would rescale the rest of that weight, so there the neighbors' zeros silence the channels.
    """
    model = copy.deepcopy(original)
    parameters = {
        name: parameter
        for name, parameter in model.named_parameters()
        if ".parametrizations." not in name and not hasattr(model.get_submodule(name.rpartition(".")[0]), "weight_u")
    }
    with torch.no_grad():
        for name, axes in kept.items():
            for axis, indices in axes.items() if name in parameters else ():
                removed = sorted(set(range(parameters[name].shape[axis])) - set(indices))
                parameters[name].index_fill_(axis, torch.tensor(removed, device=parameters[name].device), 0)
    return model


def other_inputs(inputs):
    """New values, one more sample, and token sequences that are longer."""

    def vary(tensor):
        if tensor.is_floating_point():
            return torch.randn(len(tensor) + 1, *tensor.shape[1:], dtype=tensor.dtype)
        return torch.randint(3, int(tensor.max()) + 1, (len(tensor) + 1, tensor.shape[1] + 3))

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        return (
            {key: vary(value) for key, value in inputs.items()} if isinstance(inputs, dict) else (*map(vary, inputs),)
        )


@torch.no_grad()
def distance(model, reference, inputs):
    """The largest error of any output, relative to that output's size."""
    pairs = list(zip(outputs(call(model, inputs)), outputs(call(reference, inputs)), strict=True))
    assert [left.shape for left, _ in pairs] == [right.shape for _, right in pairs]
    return max(float((left - right).norm() / right.norm()) for left, right in pairs)


def train_one_step(model, inputs):
    """Forward and backward in training mode, on a copy."""
    model = copy.deepcopy(model).train()
    sum(output.square().mean() for output in outputs(call(model, inputs))).backward()


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


def state(model):
    """Everything that an edit could touch, to compare with `==`."""
    plain = (int, float, str, tuple, list, type(None))
    return (
        [(name, t.shape, t.dtype, t.flatten().view(torch.uint8).numpy().tobytes()) for name, t in _tensors(model)],
        [(name, parameter.requires_grad) for name, parameter in model.named_parameters()],
        [
            (name, type(module), {key: repr(value) for key, value in vars(module).items() if isinstance(value, plain)})
            for name, module in model.named_modules()
        ],
        [module.config.to_dict() for module in model.modules() if hasattr(getattr(module, "config", None), "to_dict")],
    )


def _tensors(model):
    return [
        (name, tensor.detach().contiguous()) for name, tensor in (*model.named_parameters(), *model.named_buffers())
    ]


def generated(model, tokens, **options):
    """The logits of each of four greedy steps."""
    options |= {"min_new_tokens": 4, "max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(tokens, do_sample=False, **options).logits)
