"""The tokenizer that `trim_vocabulary` returns, held against the one that it was given."""

import random

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import nn

from tests.models import snapshot
from tests.tiny_tokenizers import GREEK, KINDS, LATIN, batch, model_for, tiny_tokenizer
from workbench import Workbench, WorkbenchError, surgery


def pieces(tokenizer, *texts):
    return tokenizer.convert_ids_to_tokens(tokenizer(*texts)["input_ids"])


def trimmed(tokenizer, texts):
    return surgery.trim_vocabulary(nn.Embedding(len(tokenizer.get_vocab()), 2), tokenizer, texts).tokenizer


@pytest.mark.parametrize("kind", KINDS)
def test_it_splits_the_texts_alike_encodes_all_else_and_reloads(kind, tmp_path):
    old = tiny_tokenizer(kind)
    old.padding_side = "left"
    old(LATIN, padding=True, truncation=True, max_length=3)  # which it remembers
    before = old.backend_tokenizer.to_str()
    new = trimmed(old, iter(LATIN))
    assert old.backend_tokenizer.to_str() == before
    assert (type(new), new.padding_side) == (type(old), "left")
    assert len(new) < len(old) - 30
    new.save_pretrained(tmp_path)
    rng, chat = random.Random(0), [{"role": role, "content": LATIN[0].split()[1]} for role in ("system", "user")]
    others = [*GREEK, *("".join(rng.choices("abcdefβδεζθλ  ü猫", k=12)) for _ in range(200))]
    for each in (new, transformers.AutoTokenizer.from_pretrained(tmp_path)):
        assert all(pieces(each, text) == pieces(old, text) for text in LATIN)
        assert pieces(each, *LATIN[:2]) == pieces(old, *LATIN[:2])
        assert each.eos_token_id == len(each) - 1 == each(LATIN[0])["input_ids"][-1]
        chats = [t.convert_ids_to_tokens(t.apply_chat_template(chat, return_dict=False)) for t in (each, old)]
        assert chats[0] == chats[1]
        for text in others:
            assert each.decode(each(text)["input_ids"]) == old.decode(old(text)["input_ids"])
    assert len(pieces(new, GREEK[0])) > len(pieces(old, GREEK[0]))


def test_bpe_keeps_the_merges_that_it_makes_and_no_others():
    vocab = {token: index for index, token in enumerate(["a", "b", "c", "bc", "ab", "abc", "ca"])}
    old = Tokenizer(models.BPE(vocab, [("b", "c"), ("a", "b"), ("ab", "c"), ("a", "bc"), ("c", "a")]))
    old.post_processor = processors.Sequence([processors.BertProcessing(("ca", 6), ("ca", 6))])
    new = trimmed(old, ["abc"])
    assert new.get_vocab() == {"a": 0, "b": 1, "c": 2, "bc": 3, "abc": 4, "ca": 5}
    assert new.encode("abc").ids == [5, 4, 5]


def test_a_letter_that_is_only_in_a_longer_token_can_still_be_encoded():
    vocab = ["?", "a", "##a", "aa", "aaa", "aß"]
    old = Tokenizer(models.WordPiece({token: index for index, token in enumerate(vocab)}, unk_token="?"))
    assert trimmed(old, ["aa"]).encode("aßa").tokens == ["aß", "##a"]


@pytest.mark.parametrize("name", ["XLMRobertaTokenizer", "T5Tokenizer"])
def test_a_class_that_rebuilds_its_backend_still_knows_the_unknown_token(name, tmp_path):
    first = ["<s>", "<pad>", "</s>", "<unk>"] if "XLM" in name else ["<pad>", "</s>", "<unk>"]
    vocab = [(token, 0.0) for token in first] + [("▁", -1), ("▁bb", -1), ("▁aa", -1), ("a", -3), ("b", -4)]
    old = getattr(transformers, name)(vocab=[(token, float(score)) for token, score in vocab])
    trimmed(old, ["aa"]).save_pretrained(tmp_path)
    new = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert (type(new), len(new)) == (type(old), len(old) - 1)
    assert pieces(new, "aa ü") == pieces(old, "aa ü")
    assert new.all_special_tokens == old.all_special_tokens


def _word_level():
    tokenizer = Tokenizer(models.WordLevel({"a": 0}, unk_token="a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer


def _with_added_token(tokenizer):
    tokenizer.add_tokens(["brandnew"])
    return tokenizer


@pytest.mark.parametrize(
    ("settings", "arguments", "cause"),
    [
        ({"vocab_size": 400, "eos_token_id": 2}, lambda t: (t, LATIN), "not the model's: it has 5.. tokens"),
        ({"vocab_size": 900}, lambda t: (t, LATIN), "not the model's: .* 900 rows"),
        (dict.fromkeys(["bos_token_id", "pad_token_id", "eos_token_id"], 99), lambda t: (t, LATIN), "config's is 99"),
        ({}, lambda t: (_with_added_token(t), ["brandnew"]), "resize_embedding first"),
        ({}, lambda t: (str.split, LATIN), "must be a fast tokenizer"),
        ({}, lambda t: (_word_level(), LATIN), "no subwords"),
        ({}, lambda t: (t, []), "no texts or ids"),
        ({}, lambda t: (None, LATIN), "Texts need a tokenizer"),
        ({}, lambda t: (t, __file__), "pass its lines"),
        ({}, lambda t: (t, ["a", {"text": "b"}]), "number 1 is a dict"),
        ({}, lambda t: ([1, 9999],), "but one is 9999"),
    ],
)
def test_bad_input_is_refused_and_nothing_changes(settings, arguments, cause):
    tokenizer = tiny_tokenizer()
    wb = Workbench(model_for(tokenizer, **settings))
    before = snapshot(wb.model)
    with pytest.raises(WorkbenchError, match=cause):
        wb.trim_vocabulary(*arguments(tokenizer))
    assert (snapshot(wb.model), len(wb.recipe)) == (before, 0)


def test_another_tokenizer_of_the_same_size_is_told_from_the_one_beside_the_model(tmp_path):
    own, other = tiny_tokenizer("byte-level"), tiny_tokenizer("byte fallback")
    other.add_tokens([f"<{number}>" for number in range(len(own) - len(other))])
    model_for(own).save_pretrained(tmp_path)
    own.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(WorkbenchError, match="not the model's: its token"):
        surgery.trim_vocabulary(model, other, LATIN)
    with torch.no_grad():
        new = surgery.trim_vocabulary(model, own, LATIN).tokenizer
        assert model(**batch(new, GREEK)).logits.shape[-1] == len(new)
