"""Trains small mixtures of experts on bytes, removes experts by each ranking, and scores what is left on other text.

python -m benchmarks.expert_ranking DATA, where the folder has wikitext2_valid.txt and wikitext2_test.txt.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers

from workbench import Workbench

LENGTH, BATCH, STEPS, EXPERTS, RANDOM_DRAWS = 32, 16, 600, 16, 4
AMOUNTS = (0.25, 0.5)


def windows(file, count):
    text = torch.tensor(list(file.read_bytes()))
    return text[torch.randint(len(text) - LENGTH, (count, 1)) + torch.arange(LENGTH)]


def trained(batches, *, renormalize):
    sizes = {"vocab_size": 256, "hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 2}
    routing = {"num_experts": EXPERTS, "num_experts_per_tok": 2, "norm_topk_prob": renormalize}
    config = transformers.OlmoeConfig(**sizes, **routing, num_attention_heads=4, eos_token_id=0, use_cache=False)
    model = transformers.OlmoeForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), 6e-3, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=len(batches), pct_start=0.1)
    for batch in batches:
        model(batch, labels=batch, output_router_logits=True).loss.backward()  # with the load-balancing loss
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model.eval()


@torch.no_grad()
def loss(model, text):
    return model(text, labels=text).loss.item()


def rows(folder, seed, *, renormalize):
    torch.manual_seed(seed)
    batches = windows(folder / "wikitext2_valid.txt", STEPS * BATCH).split(BATCH)
    test, model = windows(folder / "wikitext2_test.txt", 256), trained(batches, renormalize=renormalize)
    wb, uncut, rng = Workbench(model, batches[0]), loss(model, test), np.random.default_rng(seed)
    wb.calibrate(batches[:8])
    shares = {layer: own.to_numpy() for layer, own in wb.expert_usage()["share"].groupby("layer")}
    rankings = [("default", {}), ("share of tokens", {"scores": shares}), ("weight norm", {"scores": "magnitude"})]
    rankings += [("random", {"scores": {layer: rng.random(EXPERTS) for layer in shares}}) for _ in range(RANDOM_DRAWS)]
    for amount in AMOUNTS:
        for name, options in rankings:
            wb.slim(amount=amount, only="experts", **options)
            yield {"renormalize": renormalize, "amount": amount, "ranking": name, "rise": loss(model, test) - uncut}
            wb.undo()
    print(f"Seed {seed}, renormalize={renormalize}: the uncut loss is {uncut:.3f} nats a byte.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    runs = (rows(options.folder, seed, renormalize=each) for each in (True, False) for seed in range(options.seeds))
    table = pd.DataFrame([row for run in runs for row in run])
    print(table.pivot_table("rise", ["renormalize", "amount"], "ranking").round(3).to_string())


if __name__ == "__main__":
    main()
