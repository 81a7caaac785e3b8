"""Seeded changes to a file: to its bytes, or to its structure, so that the change gets past the first checks."""

import copy
import io
import json
import re
import zipfile

import safetensors.torch
import torch
import yaml

_VALUES = [None, True, False, 0, 1, -1, 2, 7, 0.5, -0.5, 2**31, 2**63, 10**400, 1e308, float("nan"), float("inf")]
_VALUES += ["", "x", "4", "0", "*", "re:(", "\0", "\ud800", [], [0], [[]], [None], ["x"], {}, {"": None}, {"x": 1}]
_PATCHES = [b"\0", b"\x01", b"\x7f", b"\x80", b"\xff", b"\xff" * 4, b"\xff" * 8, b"\xff\xff\xff\x7f", b"\0" * 8]
_WORDS = [*"*?[]{}()\\.,:;\"'\n\r\t\0 -|+^$é", "", "re:", "nan", "inf", "-1", "1e999", "9" * 30, "9" * 5000, "(" * 999]
_DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.bfloat16, torch.float8_e4m3fn]


def of_bytes(data, chance):
    start, size = chance.randrange(len(data) + 1), chance.choice([1, 2, 4, 8, 40])
    patch = chance.choice([chance.choice(_PATCHES), chance.randbytes(1), bytes(b ^ 1 for b in data[start : start + 1])])
    other = chance.randrange(len(data) + 1)
    return chance.choice(
        [
            *[data[:start] + patch + data[start + len(patch) :]] * 6,
            data[:start],
            data[:start] + data[start + size :],
            data[:start] + data[other : other + size] + data[start:],
        ]
    )


def of_text(data, chance):
    words = re.split(r"([^\w.])", data.decode(errors="replace"))
    at, word = chance.randrange(len(words)), chance.choice([*_WORDS, chance.choice(words)])
    words[at] = chance.choice([word, word + words[at], words[at] + word])
    return "".join(words).encode()


def _places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


def _of_tree(value, chance):
    """One value is replaced by an odd one, or by another of the file's, or is wrapped, renamed or deleted."""
    places = list(_places(root := [value]))
    (holder, key), (other, other_key) = chance.choice(places), chance.choice(places)
    holder[key] = copy.deepcopy(chance.choice([*[chance.choice(_VALUES)] * 6, other[other_key], [holder[key]]]))
    if holder is not root and chance.random() < 0.2:
        removed = holder.pop(key)
        if isinstance(holder, dict) and chance.random() < 0.5:
            holder[of_text(str(key).encode(), chance).decode()] = removed
    return root[0]


def of_json(data, chance):
    return json.dumps(_of_tree(json.loads(data), chance)).encode()


def of_yaml(data, chance):
    return yaml.safe_dump(_of_tree(yaml.safe_load(data), chance), sort_keys=False).encode()


def of_header(data, chance):
    end = 8 + int.from_bytes(data[:8], "little")
    header = of_json(data[8:end], chance)
    return len(header).to_bytes(8, "little") + header + data[end:]


def of_tensors(data, chance):
    """A valid safetensors file, in which one tensor does not fit the others."""
    tensors = safetensors.torch.load(data)
    tensor = tensors.pop(name := chance.choice(sorted(tensors)))
    filling = torch.tensor(chance.choice([0, -1, 255, 2**31 - 1, float("nan")]))
    forms = [tensor[None], tensor.flatten(), tensor.flatten()[:0], tensor.flatten()[0], tensor.transpose(0, -1)]
    forms += [tensor.to(chance.choice(_DTYPES)), filling.to(tensor.dtype).expand(tensor.shape), None]
    forms += [tensor[:0], tensor[1:], tensor[..., 1:]] if tensor.ndim else []
    forms += [tensors[other] for other in sorted(tensors)[:1]]
    if name.endswith("__nf4"):  # bitsandbytes keeps JSON in a tensor
        forms = [torch.tensor(list(of_json(tensor.numpy().tobytes(), chance)), dtype=torch.uint8)]
    if (form := chance.choice(forms)) is not None:
        tensors[name] = form.clone(memory_format=torch.contiguous_format)
    return safetensors.torch.save(tensors)


def of_member(data, chance):
    """A valid zip archive, with a change to its pickle or to one of its arrays."""
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(written := io.BytesIO(), "w") as new:
        chosen = chance.choice([name for name in old.namelist() if name.endswith((".pkl", ".npy"))])
        for name in old.namelist():
            new.writestr(zipfile.ZipInfo(name), of_bytes(old.read(name), chance) if name == chosen else old.read(name))
    return written.getvalue()


_BY_SUFFIX = {
    "json": [of_json, of_json, of_json, of_text],
    "yaml": [of_yaml, of_yaml, of_yaml, of_text],
    "safetensors": [of_header, of_tensors, of_tensors],
    **{suffix: [of_member] * 3 for suffix in ("pth", "ckpt", "npz")},
    **{suffix: [of_text] * 3 for suffix in ("csv", "txt")},
}


def mutated(name, data, chance):
    mutate = chance.choice([of_bytes, *_BY_SUFFIX.get(name.rpartition(".")[2], [])])
    for _ in range(chance.choice([1, 1, 2, 3]) if mutate in (of_bytes, of_text, of_json, of_member) else 1):
        data = mutate(data, chance)
    return data
