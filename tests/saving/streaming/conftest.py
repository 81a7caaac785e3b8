import pytest
import torch


@pytest.fixture
def llama(tmp_path):
    """A small bfloat16 Llama, its inputs, and the folder that it is saved in."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, num_hidden_layers=3, **sizes)).eval()
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    model.save_pretrained(tmp_path / "source", max_shard_size="30KB")
    (tmp_path / "source" / "tokenizer.json").write_text("{}")
    return model, {"input_ids": torch.randint(50, (2, 6))}, tmp_path / "source"
