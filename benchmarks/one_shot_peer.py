"""The plain optimal-brain-surgeon cut of DistilBERT: the same share everywhere, and each layer refitted alone."""

from collections import defaultdict

import torch

from workbench import surgery
from workbench.analysis.solvers.units import OptimalBrainSurgeon

DAMPING = 0.01  # of the mean diagonal


@torch.no_grad()
def cut(task, amount):
    model, readers, indices = task.model, {}, {}
    for number, layer in enumerate(model.distilbert.transformer.layer):
        path, attention = f"{task.blocks}.layer.{number}", layer.attention
        readers[attention.out_lin] = f"{path}.attention", attention.n_heads
        readers[layer.ffn.lin2] = f"{path}.ffn.lin1", layer.ffn.lin2.in_features
    for reader, gram in _grams(model, readers, task.batches).items():
        group, units = readers[reader]
        hessian = gram / gram.diagonal().mean() + DAMPING * torch.eye(len(gram), device=gram.device)
        columns = torch.arange(len(gram)).view(units, -1)
        order = OptimalBrainSurgeon(reader.weight[None], hessian[None]).costs(columns).argsort().tolist()
        indices[group] = order[: round(amount * units)]
        kept = columns[order[len(indices[group]) :]].flatten()
        reader.weight[:, kept] = torch.linalg.solve(hessian[kept][:, kept], hessian[kept] @ reader.weight.T).T
    surgery.slim(model, task.inputs, indices=indices)
    return model


def _grams(model, readers, batches):
    grams = defaultdict(int)

    def add(reader, inputs):
        rows = inputs[0][real]
        grams[reader] += rows.T @ rows

    hooks = [reader.register_forward_pre_hook(add) for reader in readers]
    for batch in batches:
        real = batch["attention_mask"].bool()
        model(**batch)
    for hook in hooks:
        hook.remove()
    return grams
