"""What slim's default ranking keeps of real models without calibration, beside weight norm and random units.

    python -m benchmarks.slim_ranking FOLDER [MODEL ...]

FOLDER is that of `benchmarks.quality`. The example inputs are one sentence or one photograph, and are not scored.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch

from benchmarks.quality_tasks import SENTIMENT
from workbench.analysis.channels import choosing
from workbench.analysis.channels.listing import analyze
from workbench.analysis.channels.ranking import rank
from workbench.analysis.channels.scores import magnitudes
from workbench.model.running.context import ModelContext

AMOUNTS = (0.05, 0.25)
SENTENCE = "The committee met on Tuesday to discuss the new budget, but it could not agree on how to pay for the roads."


def language(folder, name):
    """Perplexity on the first 4 windows of 256 tokens of WikiText-2's test file."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = (folder / "wikitext2_test.txt").read_text()[:10_000]
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids[:1024]).view(4, 256)
    return model, dict(tokenizer(SENTENCE, return_tensors="pt")), lambda: math.exp(model(ids, labels=ids).loss)


def sentiment(folder):
    """The share of probability that moves, in percent, on the 128 shortest of SST-2's development sentences."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SENTIMENT)
    model = AutoModelForSequenceClassification.from_pretrained(SENTIMENT)

    def read(part):
        return [line.rsplit("\t", 1)[0] for line in (folder / f"sst2_{part}.tsv").read_text().splitlines()]

    def encoded(texts):
        return dict(tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False))

    scored = encoded(sorted(read("dev"), key=lambda text: len(tokenizer.tokenize(text)))[:128])
    return model, encoded(read("train")[:1]), moved(lambda: model.eval()(**scored).logits)


def photographs(folder):
    """The same, on 32 crops of scikit-learn's two photographs. The example is matplotlib's portrait."""
    import timm
    from matplotlib import cbook, image
    from sklearn.datasets import load_sample_images
    from torchvision.transforms import v2

    def prepared(pixels, resize):
        normalize = v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
        return normalize(resize(torch.tensor(pixels).permute(2, 0, 1) / 255))

    model, crop = timm.create_model("resnet18.a1_in1k", pretrained=True), v2.RandomResizedCrop(160, (0.3, 1))
    scored = torch.stack([prepared(pixels, crop) for pixels in load_sample_images().images * 16])
    example = prepared(image.imread(cbook.get_sample_data("grace_hopper.jpg")), v2.Resize((224, 224)))
    return model, example[None], moved(lambda: model.eval()(scored))


def moved(logits):
    before = logits().softmax(1)
    return lambda: 50 * float((logits().softmax(1) - before).abs().sum(1).mean())


TASKS = {
    "smollm2": lambda folder: language(folder, "HuggingFaceTB/SmolLM2-135M"),
    "distilgpt2": lambda folder: language(folder, "distilbert/distilgpt2"),
    "distilbert": sentiment,
    "resnet18": photographs,
}


def score_without(analysis, scores, amount, score):
    """Zeroes the lowest units where they are read, which slim proves equal to removing them, and takes less time."""
    gone = analysis.gone({group: choosing.lowest(group, own, group.size * amount) for group, own in scores.items()})
    tensors = analysis.runnable.tensors
    before = {name: tensor.data for name, tensor in tensors.items()}
    for axis in {axis for group in scores for axis in group.readers}:
        indices = torch.from_numpy(np.flatnonzero(gone[axis.start : axis.stop]))
        tensors[axis.tensor].data = tensors[axis.tensor].data.index_fill(axis.dim, indices, 0)
    value = score()
    for name, data in before.items():
        tensors[name].data = data
    return value


@torch.no_grad()
def measure(name, folder):
    torch.manual_seed(0)
    model, example, score = TASKS[name](folder)
    context, generator = ModelContext(model.eval(), example), np.random.default_rng(0)
    analysis = analyze(context, context.tree(), check=False)
    groups = [group for group in analysis.groups if not group.lock and not group.inexact]
    default = rank(analysis, groups, context)
    print(f"{name}: unedited {score():.1f}. {default.note}", flush=True)
    random = {group: generator.random(group.size) for group in groups}
    for label, scores in {
        "default": default.scores,
        "magnitude": magnitudes(analysis, groups),
        "random": random,
    }.items():
        figures = (f"{score_without(analysis, scores, amount, score):,.1f} at {amount:.0%}" for amount in AMOUNTS)
        print(f"  {label}: {', '.join(figures)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=list(TASKS))
    options = parser.parse_args()
    for name in options.models:
        measure(name, options.folder)
