"""Trims a multilingual sentence encoder to English, and measures it on English that the trim did not see.

python -m benchmarks.vocabulary DATA, where the folder has wikitext2_valid.txt, wikitext2_test.txt, sst2_train.tsv and
sst2_dev.tsv.
"""

import argparse
import time
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

from workbench import Workbench

MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
SCORED, BATCH = 256, 32  # sentences of each set


def sentences(file):
    lines = file.read_text("utf-8").splitlines()
    if file.suffix == ".tsv":
        return [line.split("\t")[0] for line in lines]
    parts = (part for line in lines if not line.startswith(" =") for part in line.split(" . "))
    return [part.strip() for part in parts if part.strip()]


@torch.no_grad()
def embeddings(model, tokenizer, texts):
    """The mean over tokens, as the model's card has it."""
    found = []
    for start in range(0, len(texts), BATCH):
        inputs = tokenizer(texts[start : start + BATCH], padding=True, truncation=True, return_tensors="pt")
        real = inputs["attention_mask"][..., None]
        found.append((model(**inputs).last_hidden_state * real).sum(1) / real.sum(1))
    return torch.cat(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    folder = parser.parse_args().data
    given = sentences(folder / "wikitext2_valid.txt") + sentences(folder / "sst2_train.tsv")
    sets = {"given": given} | {name: sentences(folder / name) for name in ("wikitext2_test.txt", "sst2_dev.tsv")}
    samples = {name: sorted(texts[:: len(texts) // SCORED][:SCORED], key=len) for name, texts in sets.items()}
    old, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL).eval()
    before = {name: embeddings(model, old, texts) for name, texts in samples.items()}
    wb, start = Workbench(model), time.process_time()
    report = wb.trim_vocabulary(old, given)
    print(f"{report}\nThat took {time.process_time() - start:.0f} s of CPU time.\n")
    print("| Text | Sentences | Split as before | Tokens | Mean cosine | Lowest cosine |\n|---|--:|--:|--:|--:|--:|")
    for name, texts in sets.items():
        olds, news = ([each.tokenize(text) for text in texts] for each in (old, report.tokenizer))
        same = sum(first == second for first, second in zip(olds, news, strict=True)) / len(texts)
        growth = sum(map(len, news)) / sum(map(len, olds)) - 1
        cosines = torch.cosine_similarity(before[name], embeddings(model, report.tokenizer, samples[name]))
        print(f"| {name} | {len(texts):,} | {same:.1%} | {growth:+.1%} | {cosines.mean():.4f} | {cosines.min():.4f} |")


if __name__ == "__main__":
    main()
