"""`resize_embedding` reaches every table that token ids index, and no other."""

import copy

import pytest
import torch
import transformers
from torch import nn

import workbench
from tests.integrations.configs.models import SIZES, TOKENS, assert_reloads, decoder
from tests.table.rows import ROWS
from workbench import Workbench, WorkbenchError, surgery


def shapes(model):
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def gemma(size):
    return decoder("gemma4_text", vocab_size=size, vocab_size_per_layer_input=size)


def t5_gemma(size):
    half = SIZES | {"head_dim": 8, "vocab_size": size, "num_hidden_layers": 1}
    config = transformers.T5GemmaConfig(encoder=half, decoder=half, vocab_size=size)
    return transformers.T5GemmaForConditionalGeneration(config).eval()


def untied_bart(size):
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = transformers.BartConfig(vocab_size=size, max_position_embeddings=62, tie_word_embeddings=False, **sizes)
    return transformers.BartForConditionalGeneration(config).eval()


@pytest.mark.parametrize("has_inputs", [False, True])
@pytest.mark.parametrize("make", [gemma, t5_gemma, untied_bart])
def test_transformers_gets_the_shapes_of_its_own_constructor(make, has_inputs, tmp_path):
    model, names = make(64), ["input_ids"] if make is gemma else ["input_ids", "decoder_input_ids"]
    wb = Workbench(model, dict.fromkeys(names, TOKENS) if has_inputs else None)
    wb.resize_embedding(66)
    assert shapes(model) == shapes(make(66))
    assert_reloads(model, dict.fromkeys(names, torch.tensor([[3, 65]])), tmp_path / "theirs")
    wb.save(tmp_path / "ours")
    restored = workbench.restore(tmp_path / "ours", make(64))
    assert (shapes(restored), restored.config.vocab_size) == (shapes(model), 66)


class Tables(nn.Module):
    """Each has eight rows, and the example's ids are the positions."""

    def __init__(self):
        super().__init__()
        self.words, self.values, self.places, self.target = (nn.Embedding(8, 4) for _ in range(4))
        self.gain, self.scale = nn.Parameter(torch.ones(8, 1)), nn.Parameter(torch.ones(8, 1))

    def forward(self, ids, other_ids):
        hidden = self.words(ids) + self.values(ids) * self.gain[ids] + self.places(torch.arange(8))
        return hidden * self.scale + self.target(other_ids)


def test_a_run_tells_tables_of_tokens_from_others_of_the_same_length():
    model, ids = Tables(), torch.arange(8)
    original, wb = copy.deepcopy(model), Workbench(model, (ids, ids))
    wb.resize_embedding(10, target="words")
    assert {name for name, shape in shapes(model).items() if shape[0] == 10} == {
        "words.weight",
        "values.weight",
        "gain",
    }
    assert torch.equal(model(ids, ids), original(ids, ids))
    wb.undo()
    assert shapes(model) == shapes(original)


def test_a_detectors_queries_are_not_taken_for_tokens():
    model = ROWS["DETR"].model()  # it has as many queries as logits
    with pytest.raises(WorkbenchError, match="no token embedding"):
        surgery.resize_embedding(model, 9)
    surgery.resize_embedding(model, 9, target="model.query_position_embeddings")
    assert (model.config.num_queries, model.class_labels_classifier.out_features) == (9, 6)


def test_a_table_that_no_token_indexes_is_not_taken_for_the_vocabulary():
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 8}
    convs = {"conv_dim": (4,), "conv_stride": (2,), "conv_kernel": (2,)}
    with pytest.raises(WorkbenchError, match=r"no token embedding.*rel_attn_embed"):
        surgery.resize_embedding(transformers.WavLMForCTC(transformers.WavLMConfig(**sizes, **convs)), 400)

    class Quantizer(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(6, 4)

        def forward(self, x):
            return self.embedding(torch.cdist(x, self.embedding.weight).argmin(1))

    wb = Workbench(Quantizer(), torch.randn(3, 4))
    with pytest.raises(WorkbenchError, match="no token embedding"):
        wb.resize_embedding(9)
    wb.resize_embedding(9, target="embedding")
    assert len(wb.model.embedding.weight) == 9


def test_the_size_that_the_loss_reads_follows():
    sizes = {f"{part}_{key}": 1 for part in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
    config = transformers.MarianConfig(vocab_size=20, d_model=8, pad_token_id=1, decoder_start_token_id=1, **sizes)
    model, tokens = transformers.MarianMTModel(config), torch.tensor([[3, 23]])
    surgery.resize_embedding(model, 24)
    assert model(tokens, labels=tokens).loss.isfinite()
