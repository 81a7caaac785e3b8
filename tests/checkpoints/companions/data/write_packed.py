"""Writes packed.safetensors. Run it with the packages of auto-gptq 0.7.1 and autoawq 0.2.6 on the path.

Each layer is packed by its library. `expected` is what that library's own layer makes of an identity matrix.
"""

from pathlib import Path

import torch
from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
from awq.modules.linear.gemm import WQLinear_GEMM
from safetensors.torch import save_file

torch.manual_seed(0)
saved = {}
for name, bits in ("gptq2", 2), ("gptq3", 3), ("gptq4", 4), ("gptq8", 8), ("awq", 4):
    scales, zeros = 2.0 ** torch.randint(-8, -4, (32, 2)), torch.randint(1, 2**bits, (32, 2)).float()
    groups = (torch.arange(64) if name == "awq" else torch.randperm(64)) // 32
    linear = torch.nn.Linear(64, 32, bias=False)
    linear.weight.data = (torch.randint(2**bits, (32, 64)) - zeros[:, groups]) * scales[:, groups]
    if name == "awq":
        layer = WQLinear_GEMM.from_linear(linear, bits, 32, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    else:
        layer = QuantLinear(bits, 32, 64, 32, bias=False)
        layer.pack(linear, scales, zeros, groups.int())
        layer.half()
    expected = layer(torch.eye(64).half()[None])[0].T
    assert torch.equal(expected.float(), linear.weight)
    saved |= {
        f"{name}.{key}": value.contiguous() for key, value in (layer.state_dict() | {"expected": expected}).items()
    }
save_file(saved, Path(__file__).with_name("packed.safetensors"))
