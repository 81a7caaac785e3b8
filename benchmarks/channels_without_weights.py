"""Finds the channel groups of a Llama with 70 B parameters on the meta device, then removes blocks and units.

python -m benchmarks.channels_without_weights [--layers N]
"""

import argparse
import resource
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import workbench


def timed(label, work):
    started = time.perf_counter()
    result = work()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{label:16}{time.perf_counter() - started:6.1f} s, {peak:.1f} GB at the peak so far", flush=True)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=80)
    layers = parser.parse_args().layers
    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=layers,
        num_attention_heads=64,
        num_key_value_heads=8,
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    wb = workbench.Workbench(model, {"input_ids": torch.zeros(1, 16, dtype=torch.long)})
    groups = timed("channel_groups", wb.channel_groups)
    assert sum(not group.locked for group in groups.values()) == 2 * layers + 1, groups
    print(timed("remove", lambda: wb.remove(f"model.layers.{layers // 2}")))
    print(timed("slim", lambda: wb.slim(amount=0.5)))


if __name__ == "__main__":
    main()
