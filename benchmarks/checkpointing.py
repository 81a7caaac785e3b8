"""The memory that a training step needs for its activations, beside each library's own checkpointing.

    python -m benchmarks.checkpointing [--device cuda]

It is the peak above the weights and their gradients. On the CPU that is read from the process, which needs Linux.
"""

import argparse
import copy
import ctypes
import time

import timm
import torch
import transformers
from torch import nn

from benchmarks.memory import watch_peak
from workbench import surgery


def measured_step(model: nn.Module, inputs: torch.Tensor) -> tuple[int, float, torch.Tensor]:
    """The peak bytes, the seconds, and all the gradients."""
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter).fill_(0)  # written to, so that its pages count already
    torch.manual_seed(0)
    peak, start = watch_peak(inputs.device.type), time.perf_counter()
    output = model(inputs)
    getattr(output, "last_hidden_state", output).sin().mean().backward()
    if inputs.is_cuda:
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    return peak(), seconds, torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def compare(label: str, original: nn.Module, inputs: torch.Tensor, library: str, turn_on: str) -> None:
    ways = {"none": lambda _: None, library: lambda model: getattr(model, turn_on)()}
    ways["checkpoint_activations"] = surgery.checkpoint_activations
    plain = None
    for name, prepare in ways.items():
        prepare(model := copy.deepcopy(original).to(inputs.device).train())
        measured_step(model, inputs if inputs.is_cuda else inputs[:2, ..., :32])  # loads the kernels
        peak, seconds, gradients = measured_step(model, inputs)
        plain = plain or (seconds, gradients)
        difference = (gradients - plain[1]).norm() / plain[1].norm()
        print(f"| {label} | {name} | {peak / 1e6:,.0f} MB | {seconds / plain[0]:.2f} | {difference:.0e} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    device = parser.parse_args().device
    if device == "cpu":
        ctypes.CDLL(None).mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD: freed tensors go straight back to the system
    print("| Model | Checkpointing | Peak | Time | Gradients differ by |\n|---|---|---|---|---|")
    images = torch.randn(8, 3, 224, 224, device=device)
    compare("ResNet-50, 8 images", timm.create_model("resnet50"), images, "timm", "set_grad_checkpointing")
    gpt2 = transformers.GPT2Model(
        transformers.GPT2Config(use_cache=False, vocab_size=1000, bos_token_id=0, eos_token_id=0)
    )
    tokens = torch.randint(1000, (1, 512), device=device)
    compare("GPT-2's blocks, 512 tokens", gpt2, tokens, "transformers", "gradient_checkpointing_enable")


if __name__ == "__main__":
    main()
