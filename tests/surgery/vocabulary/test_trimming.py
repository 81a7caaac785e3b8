"""`trim_vocabulary` on models and their data, against the untrimmed model fed by the old tokenizer."""

import copy
import json

import peft
import pytest
import torch
import transformers
from torch import nn

import workbench
from tests.models import snapshot
from tests.tiny_tokenizers import GREEK, LATIN, batch, model_for, sentences, tiny_tokenizer
from workbench import Workbench, WorkbenchError, surgery
from workbench.analysis.measure.calibration_data import calibration_of

SEQ2SEQ = {f"{side}_{n}": 2 for side in ("encoder", "decoder") for n in ("layers", "attention_heads", "ffn_dim")}
MODELS = {
    "LlamaForCausalLM": {"tie_word_embeddings": False},
    "GPT2LMHeadModel": {},
    "BertForMaskedLM": {},
    "RobertaModel": {"pad_token_id": 40},  # its positions count from there
    "MPNetModel": {},
    "BartForConditionalGeneration": SEQ2SEQ,
    "T5ForConditionalGeneration": {"d_kv": 8, "d_ff": 8, "decoder_start_token_id": 300},
}


@pytest.fixture
def tokenizer():
    return tiny_tokenizer()


@torch.no_grad()
def run(model, tokenizer, texts=LATIN):
    inputs = batch(tokenizer, texts)
    return model(**inputs, **{"decoder_input_ids": inputs["input_ids"]} if model.config.is_encoder_decoder else {})[0]


@pytest.mark.parametrize("name", MODELS)
def test_the_model_computes_what_it_did_and_reloads(name, tokenizer, tmp_path):
    model = model_for(tokenizer, name, **MODELS[name], vocab_size=len(tokenizer) + 7)
    expected, before, config = run(model, tokenizer), snapshot(model), model.config.to_dict()
    wb = Workbench(model)
    report = wb.trim_vocabulary(tokenizer, LATIN)
    new = report.tokenizer
    assert model.config.vocab_size == len(new) == len(report.kept) < len(tokenizer)
    assert model.config.eos_token_id == new.eos_token_id != tokenizer.eos_token_id
    assert "on the start of 6 texts" in str(report)
    assert "plain from_pretrained loads" in str(report)
    copy.deepcopy(model).save_pretrained(tmp_path)
    expected = expected[..., report.kept] if model.get_output_embeddings() else expected
    for each in (model, type(model).from_pretrained(tmp_path)):
        torch.testing.assert_close(run(each, new), expected)
    assert wb.trimmed_tokenizer is new
    wb.undo()
    assert (snapshot(model), model.config.to_dict(), wb.trimmed_tokenizer) == (before, config, None)


@pytest.mark.parametrize("form", [lambda ids: ids, lambda ids: (ids,)], ids=["bare", "positional"])
def test_later_data_of_another_form_follows_the_ids_to_the_teacher_and_through_undo(tokenizer, form):
    wb = Workbench(model_for(tokenizer), batch(tokenizer, LATIN))
    new = wb.trim_vocabulary(tokenizer, LATIN).tokenizer
    batches = [form(batch(new, LATIN)["input_ids"])] * 2
    assert wb.distill(batches, dry_run=True).loss[0] == pytest.approx(0, abs=1e-6)
    wb.calibrate(batches)
    wb.undo()
    kept = calibration_of(wb._editor.context).batches[0]
    for each in (kept.example.inputs, kept.whole):
        assert (each[0] if isinstance(each, tuple) else each).equal(batch(tokenizer, LATIN)["input_ids"])


def test_generation_settings_and_a_high_padding_id_follow(tokenizer):
    model = model_for(tokenizer, pad_token_id=500)
    settings = model.generation_config
    settings.update(eos_token_id=[2, 450], suppress_tokens=[400, 410], bad_words_ids=[[400, 420], [410, 400]])
    vars(settings).update(sequence_bias=[[[430], 2.0]], forced_decoder_ids=[[1, None], [2, 440]], lang_to_id={"x": 460})
    report = surgery.trim_vocabulary(model, ids=[400, 420])
    assert report.kept == [0, 1, 2, 400, 420, 430, 440, 450, 460, 500, len(tokenizer) - 1]
    assert (settings.eos_token_id, settings.suppress_tokens, settings.bad_words_ids) == ([2, 7], [3], [[3, 4]])
    assert (settings.sequence_bias, settings.forced_decoder_ids) == ([[[5], 2.0]], [[1, None], [2, 6]])
    assert settings.lang_to_id == {"x": 8}
    assert model.model.embed_tokens.padding_idx == model.model.padding_idx == model.config.pad_token_id == 9
    assert report.renumber(torch.tensor([420, -100])).tolist() == [4, -100]
    with pytest.raises(WorkbenchError, match="Token 410 is not in the trimmed"):
        report.renumber(torch.tensor([410]))


class Custom(nn.Module):
    """Two tables, two heads, log-probabilities, and integers that are no token ids."""

    def __init__(self, marker=0):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.positions, self.gate = nn.Embedding(50, 8), nn.Embedding(40, 8), nn.Parameter(torch.randn(50))
        self.ahead, self.head, self.marker = nn.Linear(8, 50), nn.Linear(8, 50), marker

    def forward(self, ids, places):
        hidden = (self.words(ids) + self.positions(places)) * self.gate[ids, None] * (ids != self.marker)[..., None]
        return self.head(hidden).log_softmax(-1), self.ahead(hidden)


IDS, PLACES = torch.tensor([[0, 20, 30]]), torch.tensor([[20, 21, 30]])


def test_a_run_tells_which_tensors_hold_token_ids():
    wb = Workbench(Custom(), (IDS, PLACES))
    expected = wb.model(IDS, PLACES)[1]
    wb.calibrate(
        [(IDS, PLACES, torch.tensor([45]), torch.tensor([44]))],
        loss=lambda model, b: nn.functional.nll_loss(model(*b[:2])[0][:, -1], b[2]) / b[3],
    )
    assert wb.trim_vocabulary([10]).kept == [0, 10, 20, 30, 45]
    [kept] = calibration_of(wb._editor.context).batches
    assert [each.tolist() for each in kept.whole] == [[[0, 2, 3]], PLACES.tolist(), [4], [44]]
    torch.testing.assert_close(wb.model(*kept.example.inputs)[1], expected[..., [0, 10, 20, 30, 45]])
    assert IDS.tolist() == [[0, 20, 30]]


def test_a_model_that_knows_a_token_by_its_number_is_refused():
    wb = Workbench(Custom(marker=20), (IDS, PLACES))
    before = snapshot(wb.model)
    with pytest.raises(WorkbenchError, match="would change the output"):
        wb.trim_vocabulary([10])
    assert snapshot(wb.model) == before
    assert wb._editor.context.example.inputs[0] is IDS
    assert len(wb.trim_vocabulary(range(21)).kept) == 22


class BareHead(nn.Embedding):
    def __init__(self):
        super().__init__(50, 8)
        self.scores = nn.Parameter(torch.randn(8, 50))

    def forward(self, ids):
        return super().forward(ids) @ self.scores


def test_ids_that_cannot_follow_are_refused(tokenizer):
    with pytest.raises(WorkbenchError, match="still give 50 scores"):
        surgery.trim_vocabulary(BareHead(), [10, 20])
    wb = Workbench(model_for(tokenizer), LATIN, forward=lambda model, texts: model(**batch(tokenizer, texts)))
    with pytest.raises(WorkbenchError, match="hold no token ids"):
        wb.trim_vocabulary(tokenizer, LATIN)


def test_peft_adapters_on_the_embedding_and_the_head_are_cut(tokenizer):
    config = peft.LoraConfig(r=2, target_modules=["lm_head", "embed_tokens"], init_lora_weights=False)
    model = peft.get_peft_model(model_for(tokenizer), config)
    expected, report = run(model, tokenizer), surgery.trim_vocabulary(model, tokenizer, LATIN)
    torch.testing.assert_close(run(model.merge_and_unload(), report.tokenizer), expected[..., report.kept])


def test_a_decoder_with_its_own_vocabulary_is_left_alone(tokenizer):
    options = {"vocab_size": 700, "eos_token_id": 650, "is_decoder": True, "add_cross_attention": True}
    decoder, starts = model_for(tokenizer, "BertLMHeadModel", **options), torch.tensor([[600, 400]])
    model = transformers.EncoderDecoderModel(encoder=model_for(tokenizer, "BertModel"), decoder=decoder).eval()
    model.config.decoder_start_token_id = 600
    wb = Workbench(model, batch(tokenizer, LATIN[:1]) | {"decoder_input_ids": starts})
    assert len(wb.trim_vocabulary(tokenizer, LATIN).kept) == model.config.encoder.vocab_size < len(tokenizer)
    assert (model.config.decoder_start_token_id, decoder.config.eos_token_id) == (600, 650)
    assert torch.equal(wb._editor.context.example.inputs["decoder_input_ids"], starts)


def labeled(tokenizer, texts):
    inputs = batch(tokenizer, texts)
    return inputs | {"labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}


def test_data_and_labels_keep_their_tokens_and_come_back(tokenizer):
    wb = Workbench(model_for(tokenizer), batch(tokenizer, GREEK[:2]))
    wb.calibrate([labeled(tokenizer, GREEK[2:4])], held_out=[labeled(tokenizer, GREEK[4:6])])
    context = wb._editor.context
    example, calibration, old = context.example, calibration_of(context), copy.deepcopy(wb.model)
    report = wb.trim_vocabulary(tokenizer, LATIN)
    assert {"the example inputs", "the calibration data", "the held-out data"} <= report.reasons.keys()
    new, now = report.tokenizer, calibration_of(context)
    torch.testing.assert_close(context.example.inputs, batch(new, GREEK[:2]))
    torch.testing.assert_close(now.batches[0].whole, labeled(new, GREEK[2:4]))
    torch.testing.assert_close(now.held_out[0].example.inputs, batch(new, GREEK[4:6]))
    real = batch(tokenizer, GREEK[4:6])["attention_mask"].bool()
    lost = 1 - run(old, tokenizer, GREEK[4:6]).softmax(-1)[real][:, report.kept].sum(-1).mean()
    assert wb.drift() == pytest.approx(float(lost), abs=1e-4)
    wb.undo()
    assert context.example is example
    assert calibration_of(context) is calibration
    assert wb.drift() == pytest.approx(0, abs=1e-6)


def test_data_that_is_given_after_a_trim_follows_undo_and_redo(tokenizer):
    wb = Workbench(model_for(tokenizer, "BertModel"))
    new = wb.trim_vocabulary(tokenizer, LATIN).tokenizer
    wb.calibrate([batch(new, LATIN[:4])], held_out=[batch(new, LATIN[4:8])])
    assert wb.drift() == 0
    wb.undo()
    torch.testing.assert_close(wb._editor.context.example.inputs, batch(tokenizer, LATIN[:4]))
    assert wb.drift() == 0
    wb.set_inputs(batch(tokenizer, LATIN[8:]))
    wb.redo()
    torch.testing.assert_close(wb._editor.context.example.inputs, batch(new, LATIN[8:]))


def test_drift_on_sampled_text_goes_on_and_fitted_data_is_still_known(tokenizer):
    wb = Workbench(model_for(tokenizer), batch(tokenizer, LATIN[:4]))
    wb.calibrate([batch(tokenizer, LATIN[4:])])
    report = wb.trim_vocabulary(tokenizer, LATIN)
    assert wb.drift() == pytest.approx(1 - len(report.kept) / len(tokenizer), abs=0.02)  # random weights: even odds
    encoder = Workbench(model_for(tokenizer, "BertModel"))
    encoder.calibrate([batch(tokenizer, LATIN)])
    encoder.prune(amount=0.5, method="wanda")
    encoder.trim_vocabulary(tokenizer, LATIN)
    assert "fitted to" in encoder.prune(amount=0.6).drift_text


def test_masks_adapters_and_optimizer_moments_follow(tokenizer):
    wb = Workbench(model_for(tokenizer), inputs := labeled(tokenizer, LATIN))
    wb.prune("lm_head", amount=0.5)
    wb.add_lora("model.embed_tokens", rank=2)
    wb.unfreeze()
    wb.attach(optimizer := torch.optim.Adam(wb.model.parameters()))
    wb.model(**inputs).loss.backward()
    optimizer.step()
    weight = wb.model.lm_head.weight
    mask, moment = surgery.get_masks(wb.model)["lm_head.weight"], optimizer.state[weight]["exp_avg"]
    report = wb.trim_vocabulary(tokenizer, LATIN)
    assert torch.equal(optimizer.state[weight]["exp_avg"], moment[report.kept])
    wb.model(**labeled(report.tokenizer, LATIN)).loss.backward()
    optimizer.step()
    assert torch.equal(weight != 0, mask[report.kept])


def test_recipe_code_and_restore_need_no_tokenizer(tokenizer, tmp_path):
    batches = [batch(tokenizer, sentences("abcdef", 30, seed=5))]
    wb = Workbench(model_for(tokenizer), batches[0])
    wb.calibrate(batches, held_out=batches)
    report = wb.trim_vocabulary(tokenizer, GREEK)
    wb.trim_vocabulary(report.tokenizer, GREEK[:2])
    wb.prune(amount=0.5, method="wanda")
    assert len(report.code) < 200
    wb.save(tmp_path)
    other = Workbench(model_for(tokenizer), batches[0])
    other.calibrate(batches, held_out=batches)
    other.apply(tmp_path / "recipe.yaml")
    exec(wb.code(), names := {"model": model_for(tokenizer), "batches": batches, "inputs": batches[0]})
    for model in (other.model, names["model"], workbench.restore(tmp_path, model_for(tokenizer, seed=1))):
        assert snapshot(model) == snapshot(wb.model)
        assert model.generation_config.eos_token_id == wb.trimmed_tokenizer.eos_token_id
    again = surgery.trim_vocabulary(model_for(tokenizer), tokenizer, ids=report.kept, exact=True).tokenizer
    assert again.get_vocab() == report.tokenizer.get_vocab()
    with pytest.raises(WorkbenchError, match="needed for the example inputs"):
        Workbench(model_for(tokenizer), batch(tokenizer, sentences("βδεζθλ", 60))).apply(wb.recipe)


@pytest.mark.parametrize("planned_without_weights", [False, True])
def test_it_streams_and_leaves_the_old_tokenizer_behind(planned_without_weights, tokenizer, tmp_path):
    model, source, out = model_for(tokenizer, "GPT2LMHeadModel"), tmp_path / "source", tmp_path / "out"
    model.save_pretrained(source)
    tokenizer.save_pretrained(source)
    wb = Workbench(model)
    new = wb.trim_vocabulary(tokenizer, LATIN).tokenizer
    if planned_without_weights:
        with torch.device("meta"):
            empty = Workbench(type(model)(transformers.AutoConfig.from_pretrained(source)), weights=source)
        assert "not compared" in str(empty.trim_vocabulary(tokenizer, LATIN))
        empty.save(out)
    else:
        assert "has no tokenizer" in str(workbench.apply_to_checkpoint(wb.recipe, source, out))
    assert not list(out.glob("tokenizer*"))
    loaded = type(model).from_pretrained(out)
    torch.testing.assert_close(run(loaded, new), run(model, new))
    saved = [json.loads((out / name).read_text())["eos_token_id"] for name in ("config.json", "generation_config.json")]
    assert saved == [new.eos_token_id] * 2


def test_a_metric_never_runs_under_other_token_ids_than_it_was_set_with():
    model, seen = nn.Sequential(nn.Embedding(20, 4), nn.Linear(4, 2)), []

    def reading(token):
        return lambda model: seen.append(len(model[0].weight)) or model(torch.tensor([token])).sum()

    wb = Workbench(model, torch.tensor([[2, 9]]))
    wb.calibrate([torch.tensor([[2, 9]])])
    wb.set_metric(reading(2), name="score")  # after the trim, 2 is still an id, but of another token
    value = wb.metric_history()["value"].iloc[0]
    assert "not measured until you set it again" in str(wb.trim_vocabulary(ids=[15, 16]))
    assert wb.metric_history()["value"].isna().tolist() == [False, True]
    with pytest.raises(WorkbenchError, match="token ids have changed since the metric 'score' was set"):
        wb.sensitivity()
    assert set(seen) == {20}

    seen.clear()
    with pytest.warns(UserWarning, match="changes count from now"):
        wb.set_metric(reading(0), name="score")
    wb.undo()
    wb.trim_vocabulary(ids=[15, 16])  # the same ids again
    assert wb.metric_history()["value"].iloc[-1] == value
    assert set(seen) == {4}
