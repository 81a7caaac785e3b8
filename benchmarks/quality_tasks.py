"""The models, calibration data and scores of `benchmarks.quality`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.unseen_reviews import unseen_reviews

WINDOW = 256
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class Task(NamedTuple):
    model: nn.Module
    batches: list
    inputs: object  # on which costs are counted and time is measured
    score: Callable
    blocks: str = ""


def language(folder, device, name="openai-community/gpt2", count=64):
    """Calibrates on the first windows of WikiText-2's validation file, and scores half as many of its test file."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device).eval()

    def windows(part, count):
        text = (folder / f"wikitext2_{part}.txt").read_text()[: 16 * count * WINDOW]
        return torch.tensor(tokenizer(text, verbose=False).input_ids[: count * WINDOW]).view(count, WINDOW)

    scored = windows("test", count // 2).to(device)

    @torch.no_grad()
    def perplexity(model):
        losses = [float(model(input_ids=ids, labels=ids).loss) for ids in scored.split(2)]
        return math.exp(sum(losses) / len(losses))

    batches = [{"input_ids": ids} for ids in windows("valid", count).split(4)]
    blocks = next(path for path, module in model.named_modules() if isinstance(module, nn.ModuleList))
    return Task(model, batches, {"input_ids": batches[0]["input_ids"][:1]}, perplexity, blocks)


def sentiment(folder, device, unseen=False, tokenizer=None):
    """Calibrates on the first 1,024 training sentences of SST-2, and scores its development set or unseen reviews."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = tokenizer or AutoTokenizer.from_pretrained(SENTIMENT)
    model = AutoModelForSequenceClassification.from_pretrained(SENTIMENT).to(device).eval()

    def read(part):
        return [line.rsplit("\t", 1) for line in (folder / f"sst2_{part}.tsv").read_text().splitlines()]

    def batched(rows):
        """In order of length, which saves time on padding."""
        rows = sorted(rows, key=lambda row: len(tokenizer.tokenize(row[0])))
        for start in range(0, len(rows), 32):
            texts, labels = zip(*rows[start : start + 32], strict=True)
            encoded = tokenizer(list(texts), padding=True, return_tensors="pt", return_token_type_ids=False)
            yield dict(encoded.to(device)), torch.tensor(list(map(int, labels)), device=device)

    rows = unseen_reviews(folder, [text for text, _ in read("train") + read("dev")]) if unseen else read("dev")
    scored = list(batched(rows))

    @torch.no_grad()
    def accuracy(model):
        return 100 * sum(int((model(**x).logits.argmax(1) == y).sum()) for x, y in scored) / len(rows)

    batches = [x for x, _ in batched(read("train")[:1024])]
    return Task(model, batches, batches[len(batches) // 2], accuracy, "distilbert.transformer")


def digits(folder, device, kind):
    """Fine-tunes on 1,200 of scikit-learn's digits, calibrates on 512 of those, and scores the other 597."""
    from sklearn.datasets import load_digits

    side, learning_rate, epochs = {"resnet": (32, 4e-3, 4), "vit": (42, 5e-5, 2)}[kind]
    data, order = load_digits(), torch.randperm(1797, generator=torch.Generator().manual_seed(0))
    images = torch.tensor(data.images, dtype=torch.float32)[order, None] / 8 - 1
    images = F.interpolate(images, side, mode="bilinear").repeat(1, 3, 1, 1).to(device)
    labels = torch.tensor(data.target)[order].to(device)

    torch.manual_seed(0)
    model = (_resnet() if kind == "resnet" else _vit(side)).to(device)
    if (saved := folder / f"digits_{kind}.pth").exists():
        model.load_state_dict(torch.load(saved, map_location=device))
    else:
        _fine_tune(model, images[:1200], labels[:1200], learning_rate, epochs)
        torch.save(model.state_dict(), saved)

    @torch.no_grad()
    def accuracy(model):
        return 100 * float((model(images[1200:]).argmax(1) == labels[1200:]).float().mean())

    return Task(model.eval(), list(images[:512].split(64)), images[:64], accuracy)


def _resnet():
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)


def _vit(side):
    """DINOv2's ViT-S/14 as a timm model, which is the kind that Torch-Pruning's examples cut."""
    import timm
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from timm.layers import resample_abs_pos_embed

    theirs = load_file(hf_hub_download("facebook/dinov2-small", "model.safetensors"))
    state = {
        "cls_token": theirs["embeddings.cls_token"],
        "pos_embed": resample_abs_pos_embed(theirs["embeddings.position_embeddings"], [side // 14] * 2),
    }
    for key in ("weight", "bias"):
        state[f"patch_embed.proj.{key}"] = theirs[f"embeddings.patch_embeddings.projection.{key}"]
        state[f"norm.{key}"] = theirs[f"layernorm.{key}"]
        for number in range(12):
            new, old = f"blocks.{number}", f"encoder.layer.{number}"
            parts = [theirs[f"{old}.attention.attention.{part}.{key}"] for part in ("query", "key", "value")]
            state[f"{new}.attn.qkv.{key}"] = torch.cat(parts)
            state |= {f"{new}.{part}.{key}": theirs[f"{old}.{part}.{key}"] for part in ("norm1", "norm2", "mlp.fc1")}
            # Each layer scale is folded into the layer before it.
            for ours, layer, scale in (("attn.proj", "attention.output.dense", 1), ("mlp.fc2", "mlp.fc2", 2)):
                gain = theirs[f"{old}.layer_scale{scale}.lambda1"]
                state[f"{new}.{ours}.{key}"] = theirs[f"{old}.{layer}.{key}"] * (
                    gain[:, None] if key == "weight" else gain
                )
    model = timm.create_model("vit_small_patch14_dinov2", img_size=side, num_classes=10, init_values=0)
    assert model.load_state_dict(state, strict=False).missing_keys == ["head.weight", "head.bias"]
    return model


def _fine_tune(model, images, labels, learning_rate, epochs, size=40):
    optimizer = torch.optim.AdamW(model.train().parameters(), learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rate, epochs * math.ceil(len(images) / size))
    for _ in range(epochs):
        for picks in torch.randperm(len(images)).split(size):
            F.cross_entropy(model(images[picks]), labels[picks]).backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
