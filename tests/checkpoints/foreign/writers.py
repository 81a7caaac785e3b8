"""Files as llama.cpp's converter, PyTorch's exporters and ONNX Runtime write them."""

import re
import warnings

import gguf
import torch
import transformers
from torch import nn

SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def language_model(architecture, seed=0):
    torch.manual_seed(seed)
    if architecture == "gpt2":
        config = transformers.GPT2Config(vocab_size=32, n_embd=32, n_layer=2, n_head=4, n_positions=32)
    else:
        config = transformers.AutoConfig.for_model(architecture, **SIZES, **EXPERTS if "moe" in architecture else {})
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data.normal_()
    return model


def write_gguf(path, tensors, architecture="test", kind="F32", metadata=(), **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in dict(metadata).items():
        (writer.add_uint32 if isinstance(value, int) else writer.add_array)(key, value)
    for name, tensor in tensors.items():
        if tensor.dtype == torch.uint8:
            writer.add_tensor(name, tensor.numpy(), raw_dtype=gguf.GGMLQuantizationType[kind])
        else:
            chosen = gguf.GGMLQuantizationType[kind if tensor.ndim > 1 else "F32"]
            writer.add_tensor(name, gguf.quantize(tensor.contiguous().numpy(), chosen), raw_dtype=chosen)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def convert_to_gguf(model, path, kind="F32"):
    config, architecture = model.config, model.config.model_type.replace("_", "")
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    tensors = {}
    for name, tensor in model.named_parameters():
        tensor = tensor.detach()
        if architecture in ("llama", "granite") and re.search("[qk]_proj", name):
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        elif architecture == "gpt2" and re.search(r"\.c_\w+\.weight", name):
            tensor = tensor.T
        elif architecture == "gemma2" and "norm" in name:
            tensor = tensor + 1
        if name.endswith("experts.gate_up_proj"):
            tensors[table[name.replace("_up", "")] + ".weight"], tensor = tensor.chunk(2, 1)
            name = name.replace("gate_", "")
        tensors[table.get_name(name + ".weight" * ("experts" in name), (".weight", ".bias"))] = tensor
    sizes = {"block_count": config.num_hidden_layers, "attention.head_count": config.num_attention_heads}
    sizes["attention.head_count_kv"] = getattr(config, "num_key_value_heads", config.num_attention_heads)
    return write_gguf(path, tensors, architecture, kind, {f"{architecture}.{key}": n for key, n in sizes.items()})


class Network(nn.Module):
    """Square layers with and without a bias, a bare matrix, and a head that is exported as a Gemm."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.conv = nn.Embedding(20, 32), nn.Conv1d(32, 32, 1)
        self.body = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32, bias=False), nn.Linear(32, 32))
        self.mix, self.head = nn.Parameter(torch.randn(32, 32) / 8), nn.Linear(32, 32)

    def forward(self, ids):
        return self.head((self.body(self.conv(self.embed(ids).transpose(1, 2)).transpose(1, 2)) @ self.mix).mean(1))


IDS = torch.arange(20).view(2, 10)


def export(model, path, inputs=IDS, dynamo=False, **options):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), (inputs,), path, input_names=["ids"], dynamo=dynamo, verbose=False, **options)
    return path
