"""From a recipe to distributed fine-tuning of a causal language model. Needs transformers.

    torchrun --nproc-per-node 2 examples/finetune_distributed.py MODEL RECIPE TEXT OUT [--fsdp]

MODEL is a name on the Hugging Face Hub or a folder, RECIPE is what `wb.recipe.save()` wrote, and TEXT is a text file.
Run it again, with any number of processes or with plain `python`, and it carries on from the last checkpoint in OUT.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import workbench
from workbench import training


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    for name in ("recipe", "text", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--fsdp", action="store_true", help="shard the model, instead of copying it to each rank")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=8, help="over all ranks together")
    parser.add_argument("--length", type=int, default=128, help="tokens in each example")
    parser.add_argument("--lr", type=float, help="for the top layer, in place of the recipe's")
    return parser.parse_args(arguments)


def shard(model, device):
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for block in [module for module in model.modules() if type(module).__name__ in model._no_split_modules]:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def batch_at(step, tokens, options):
    """The same examples at any world size, so that a resumed run goes on as it would have."""
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(tokens) - options.length, (options.batch_size, 1), generator=generator)
    return tokens[starts + torch.arange(options.length)]


def fine_tune(options):
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if options.batch_size % world_size:
        raise SystemExit(f"--batch-size must be a multiple of the {world_size} processes.")
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    with training.rank_zero_first():  # one download, not one for each rank
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(options.text.read_text(encoding="utf-8"), verbose=False)["input_ids"])
    if len(tokens) <= options.length:
        raise SystemExit(f"{options.text} has only {len(tokens)} tokens. Use a longer text, or a lower --length.")

    # The recipe goes first, since it may change the structure. Its freezing, masks and rates outlast the wrapping.
    wb = workbench.Workbench(model, {"input_ids": tokens[None, :16]})
    report = wb.apply(options.recipe)
    if options.lr is not None:
        wb.set_rates(lr=options.lr)
    wrapped = shard(model, device) if options.fsdp and dist.is_initialized() else training.wrap_ddp(model.to(device))
    optimizer = torch.optim.AdamW(wb.param_groups())  # after sharding, which replaces the parameters
    first = workbench.resume(options.out, wrapped, optimizer=optimizer, missing_ok=True).step or 0
    if rank == 0:
        print(report, f"Training from step {first} on {world_size} processes.", sep="\n")

    wrapped.train()
    for step in range(first + 1, options.steps + 1):
        batch = batch_at(step, tokens, options).chunk(world_size)[rank].to(device)
        loss = wrapped(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        mean_loss = training.average_over_ranks(loss)
        if rank == 0:
            print(f"step {step}: loss {mean_loss:.4f}", flush=True)
        if step % options.save_every == 0 or step == options.steps:
            workbench.save_distributed(options.out / f"step-{step}", wrapped, optimizer=optimizer, step=step)
    return wrapped


if __name__ == "__main__":
    options = parse(None)
    if "RANK" in os.environ:  # torchrun sets it
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    fine_tune(options)
    if dist.is_initialized():
        dist.destroy_process_group()
