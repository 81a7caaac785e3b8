"""Tiny tokenizers of each kind, trained on random words, and models that fit them."""

import functools
import json
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]
KINDS = ["byte-level", "byte fallback", "word ends", "WordPiece", "Unigram"]
TEMPLATE = "{% for m in messages %}<s>{{ m.role }} {{ m.content }}</s>{% endfor %}"


def sentences(letters, count, seed=0):
    rng = random.Random(letters)
    words = ["".join(rng.choices(letters, k=rng.randint(1, 7))) for _ in range(60)]
    rng.seed(seed)
    return [" ".join(rng.choices(words, k=rng.randint(2, 6))) for _ in range(count)]


LATIN, GREEK = sentences("abcdef", 12), sentences("βδεζθλ", 12)


@functools.cache
def _trained(kind):
    options = {"vocab_size": 300, "special_tokens": SPECIALS, "show_progress": False}
    if kind == "byte-level":
        new = Tokenizer(models.BPE())
        new.pre_tokenizer, new.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        trainer = trainers.BpeTrainer(**options | {"vocab_size": 560}, initial_alphabet=new.pre_tokenizer.alphabet())
    elif kind == "byte fallback":
        new = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
        new.pre_tokenizer = pre_tokenizers.Metaspace()
        new.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
        specials = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256))]
        trainer = trainers.BpeTrainer(**options | {"vocab_size": 560, "special_tokens": specials})
    elif kind == "word ends":
        new = Tokenizer(models.BPE(unk_token="<unk>"))
        new.pre_tokenizer, new.decoder = pre_tokenizers.Whitespace(), decoders.BPEDecoder()
        trainer = trainers.BpeTrainer(**options, end_of_word_suffix="</w>")
    elif kind == "WordPiece":
        new = Tokenizer(models.WordPiece(unk_token="<unk>"))
        new.normalizer, new.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
        new.decoder, trainer = decoders.WordPiece(), trainers.WordPieceTrainer(**options)
    else:
        new = Tokenizer(models.Unigram())
        new.pre_tokenizer, new.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        trainer = trainers.UnigramTrainer(**options, unk_token="<unk>")
    chats = ["system user assistant"] * 40
    new.train_from_iterator([*sentences("abcdef", 200, 1), *sentences("βδεζθλ", 200, 1), *chats], trainer)
    description = json.loads(new.to_str())
    description["added_tokens"] = description["added_tokens"][: len(SPECIALS)]  # bytes are ordinary tokens
    new = Tokenizer.from_str(json.dumps(description))
    new.add_special_tokens(["<end>"])  # the last id, which has to move
    ends = [(token, new.token_to_id(token)) for token in ("<s>", "<end>")]
    new.post_processor = processors.TemplateProcessing("<s> $A <end>", "<s> $A <end> $B:1 <end>:1", ends)
    return new.to_str()


def tiny_tokenizer(kind="byte-level"):
    names = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "<end>", "unk_token": "<unk>"}
    backend = Tokenizer.from_str(_trained(kind))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **names)


def model_for(tokenizer, name="LlamaForCausalLM", seed=0, **settings):
    torch.manual_seed(seed)
    kind = getattr(transformers, name)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {key: getattr(tokenizer, key) for key in ("bos_token_id", "pad_token_id", "eos_token_id")}
    model = kind(kind.config_class(**{"vocab_size": len(tokenizer)} | sizes | ids | settings)).eval()
    for key, tensor in model.state_dict().items():
        if "bias" in key:
            tensor.normal_(0, 0.1)
    return model


def batch(tokenizer, texts):
    return dict(tokenizer(texts, padding=True, return_tensors="pt"))
