"""Every private name of PyTorch that the package relies on, so that one that goes fails here, by name."""

import ast
import functools
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import workbench

PACKAGE = Path(workbench.__file__).parent
HOME = PACKAGE / "base" / "torch_private.py"
ATTRIBUTES = {
    "torch.Tensor": "_base _cdata _indices _nnz _post_accumulate_grad_hooks _version",
    "torch": "_make_per_channel_quantized_tensor _make_per_tensor_quantized_tensor",
    "torch.ScriptObject": "_type",
    "torch.export.ExportedProgram": "_guards_code",
    "torch.export._unlift": "_guards_fn",
    "torch.ops.aten": "_cudnn_rnn _local_scalar_dense _scaled_dot_product_flash_attention_for_cpu",
    "torch.ops.aten.add.Tensor": "_dispatch_cache _schema",
    "torch.utils._python_dispatch.TorchDispatchMode": "_should_skip_dynamo",
    "torch.nn.Module": (
        "_buffers _get_name _modules _parameters _non_persistent_buffers_set _load_from_state_dict _save_to_state_dict "
        "_forward_hooks _forward_hooks_always_called _forward_hooks_with_kwargs _forward_pre_hooks "
        "_forward_pre_hooks_with_kwargs"
    ),
    "torch.nn.Conv2d": "_conv_forward",
    "torch.nn.RNNBase": "_flat_weights",
    "torch.nn.MultiheadAttention": "_qkv_same_embed_dim _reset_parameters",
    "torch.nn.parallel.DistributedDataParallel": (
        "_build_debug_param_to_name_mapping _build_params_for_reducer _comm_hooks _ddp_init_helper "
        "_delay_all_reduce_params _get_ddp_logging_data _has_rebuilt_buckets _remove_autograd_hooks"
    ),
    "torch.distributed.Reducer": "_get_zeros_like_grad_buckets",
    "torch.distributed.tensor.DTensor": "_local_tensor",
    "torch.optim.LBFGS": "_numel_cache",
    "torch.optim.lr_scheduler.SequentialLR": "_last_lr _milestones _schedulers",
}
NOT_FROM_PYTORCH = {"_asdict", "_replace", "_fields", "_getframe"}


def is_private(name):
    return re.match(r"_[A-Za-z]", name) is not None


@functools.cache
def nodes():
    return [(path, node) for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]


def exists(owner, name):
    """On the object itself, or on the instances of a class, whose code then assigns it."""
    if hasattr(owner, name) or hasattr(nn.Module(), name):
        return True
    has_code = inspect.isclass(owner) or inspect.ismodule(owner)
    return has_code and re.search(rf"\w\.{name}\b[^=\n]* = ", inspect.getsource(owner)) is not None


@pytest.mark.parametrize("path", ATTRIBUTES)
def test_pytorch_still_has_the_private_attributes(path):
    rest = path.split(".")[1:]
    owner = functools.reduce(getattr, rest, torch) if "ops" in rest else pkgutil.resolve_name(path)
    later = {"_should_skip_dynamo"} if torch.__version__ < "2.10" else set()  # without it, a first run is only slower
    gone = [name for name in ATTRIBUTES[path].split() if not exists(owner, name) and name not in later]
    assert not gone, f"{path} has no {gone} in PyTorch {torch.__version__}. Search the package for each, and port it."


def test_every_private_attribute_that_is_not_ours_is_listed():
    known = NOT_FROM_PYTORCH | {name for names in ATTRIBUTES.values() for name in names.split()}
    for _, node in nodes():
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            known.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store) and re.fullmatch(r"(self\.)?\w+", ast.unparse(node)):
            known.add(ast.unparse(node).removeprefix("self."))
    used = {(node.attr, path.name) for path, node in nodes() if isinstance(node, ast.Attribute)}
    assert sorted((name, file) for name, file in used if is_private(name) and name not in known) == []


def test_only_one_module_imports_private_names():
    found = []
    for path, node in nodes():
        if isinstance(node, ast.Import | ast.ImportFrom) and path != HOME:
            names = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".").split(".") for alias in node.names]
            found += [(path.name, parts) for parts in names if parts[0] == "torch" and any(map(is_private, parts))]
    assert found == []
