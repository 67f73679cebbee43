"""Faults that lie in the files of a saved model, each beside its healthy twin and its remedy."""

import json

import gguf
import kit_media
import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers.processors import TemplateProcessing

import kit
import safepad

pytestmark = pytest.mark.filterwarnings("ignore::safepad.SafePadWarning")


def checked(folder, *options):
    findings = json.loads(kit.run("check", folder, "--json", *options)[1])["findings"]
    return {one["code"]: one for one in findings if one["severity"] != "info"}


def edit(path, **changes):
    """A value of None deletes its key."""
    content = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not None}))


def appending_eos():
    tokenizer = kit.make_tokenizer()
    markers = [("<s>", 1), ("</s>", 2)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A </s>", None, markers)
    return tokenizer


def saved(folder, tokenizer, model=None):
    (model or kit.make_model(tokenizer)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("by_setting", [False, True])
def test_fix_makes_a_saved_tokenizer_leave_prompts_open(tmp_path, by_setting):
    folder = saved(tmp_path / "model", appending_eos())
    if by_setting:
        settings = {"add_bos_token": True, "add_eos_token": True}
        edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast", **settings)
    before = hf.AutoTokenizer.from_pretrained(folder)("The sky")["input_ids"]
    assert "safepad fix" in checked(folder)["prompt-ends-in-stop"]["fix"]
    assert kit.run("fix", folder, "--out", tmp_path / "fixed")[0] == 0
    assert checked(tmp_path / "fixed") == {}
    after = hf.AutoTokenizer.from_pretrained(tmp_path / "fixed")("The sky")["input_ids"]
    assert [*after, 2] == before


def test_appending_eos_is_an_info_until_a_checkpoint_is_saved():
    tokenizer, callback = appending_eos(), safepad.SafePadCallback()
    rows = [dict(tokenizer(text)) for text in kit.TEXTS]
    trainer = kit.make_trainer(tokenizer, kit.make_model(tokenizer), rows, save_strategy="steps")
    assert kit.finding(safepad.audit(trainer), "prompt-ends-in-stop").severity == "info"
    trainer.add_callback(callback)
    trainer.train()
    assert kit.faults(callback.report) == {"prompt-ends-in-stop": "warning"}


@pytest.mark.parametrize("model", [{"kind": "t5"}, {"head": "SequenceClassification"}], ids=str)
def test_other_models_may_have_eos_appended(tmp_path, model):
    tokenizer = appending_eos()
    assert checked(saved(tmp_path, tokenizer, kit.make_model(tokenizer, **model))) == {}


def with_two_matrices(folder, change):
    tokenizer = kit.make_tokenizer()
    saved(folder, tokenizer, kit.make_model(tokenizer, tie_word_embeddings=True))
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = change(tensors["model.embed_tokens.weight"].clone())
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return tensors


def last_row_trained(matrix):
    matrix[-1] += 0.5
    return matrix


def test_both_remedies_keep_both_matrices_of_a_broken_tie(tmp_path):
    folder = tmp_path / "model"
    tensors = with_two_matrices(folder, last_row_trained)
    assert list(checked(folder)) == ["tie-broken"]
    assert kit.run("fix", folder, "--out", tmp_path / "fixed")[0] == 0
    edit(folder / "config.json", tie_word_embeddings=False)
    for one in (folder, tmp_path / "fixed"):
        assert checked(one) == {}
        loaded = hf.AutoModelForCausalLM.from_pretrained(one).state_dict()
        assert all(torch.equal(loaded[name], tensors[name]) for name in tensors)


def test_an_index_that_an_earlier_save_left_hides_no_broken_tie(tmp_path):
    shards = dict.fromkeys(with_two_matrices(tmp_path, last_row_trained), "deleted.safetensors")
    edit(tmp_path / "model.safetensors.index.json", weight_map=shards)
    assert list(checked(tmp_path)) == ["tie-broken"]


@pytest.mark.parametrize("change", [torch.clone, torch.Tensor.bfloat16])
def test_a_second_copy_of_a_tied_matrix_is_no_fault(tmp_path, change):
    with_two_matrices(tmp_path, change)
    assert checked(tmp_path) == {}


def test_an_adapter_that_trains_a_tied_pair_apart_merges_correctly(tmp_path, tokenizer):
    model = kit.make_model(tokenizer, tie_word_embeddings=True)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=["embed_tokens", "lm_head"])
    with pytest.warns(UserWarning, match="tie"):
        model = peft.get_peft_model(model, lora)
        trainer = kit.make_trainer(tokenizer, model, kit.ended(tokenizer))
        assert kit.faults(safepad.audit(trainer)) == {}
        trainer.train()
        merged = model.merge_and_unload()
    assert checked(saved(tmp_path, tokenizer, merged)) == {}
    assert kit.same_weights(hf.AutoModelForCausalLM.from_pretrained(tmp_path), merged)


def test_a_stale_special_tokens_map(tmp_path):
    folder = kit.save(tmp_path, "qwen")
    edit(folder / "tokenizer_config.json", added_tokens_decoder=None)  # As transformers 5 saves it.
    edit(folder / "special_tokens_map.json", eos_token={"content": "<|im_end|>"})
    assert checked(folder) == {}
    edit(folder / "special_tokens_map.json", eos_token="<|endoftext|>")
    assert hf.AutoTokenizer.from_pretrained(folder).eos_token_id == 0
    assert gguf.SpecialVocab(folder).special_token_ids["eos"] == 2
    assert "delete special_tokens_map.json" in checked(folder)["tokenizer-mismatch"]["fix"]
    (folder / "special_tokens_map.json").unlink()
    assert checked(folder) == {}
    assert hf.AutoTokenizer.from_pretrained(folder).eos_token_id == 2


def test_two_chat_templates_in_one_folder(tmp_path):
    folder, other = kit.save(tmp_path, "qwen"), kit.chat_template("%s: ", "<|im_end|>")
    edit(folder / "tokenizer_config.json", chat_template=kit.CHATML + "{# A comment. #}")
    assert checked(folder) == {}
    edit(folder / "tokenizer_config.json", chat_template=other)
    assert hf.AutoTokenizer.from_pretrained(folder).chat_template == kit.CHATML
    assert gguf.SpecialVocab(folder).chat_template == other
    assert list(checked(folder)) == ["prompt-mismatch"]
    edit(folder / "tokenizer_config.json", chat_template=None)
    assert checked(folder) == {}
    assert gguf.SpecialVocab(folder).chat_template == kit.CHATML


def test_a_processors_stale_template(tmp_path):
    processor, model = kit_media.llava()
    processor.chat_template, stale = (
        kit.chat_template("%s: ", "</s>"),
        kit.chat_template("# %s ", "</s>"),
    )
    saved(tmp_path, processor, model)
    edit(tmp_path / "chat_template.json", chat_template=processor.chat_template)
    assert checked(tmp_path) == {}
    edit(tmp_path / "chat_template.json", chat_template=stale)
    assert hf.AutoProcessor.from_pretrained(tmp_path).chat_template == stale
    assert "delete chat_template.json" in checked(tmp_path)["prompt-mismatch"]["fix"]
    (tmp_path / "chat_template.json").unlink()
    assert checked(tmp_path) == {}


@pytest.mark.parametrize("filename", ["config.json", "generation_config.json"])
def test_a_configs_pad_id_past_the_embedding(tmp_path, tokenizer, filename):
    folder, fixed = saved(tmp_path / "model", tokenizer), tmp_path / "fixed"
    assert checked(folder) == {}
    edit(folder / filename, pad_token_id=len(tokenizer))
    assert "safepad fix" in checked(folder)["id-out-of-range"]["fix"]
    assert kit.run("fix", folder, "--out", fixed)[0] == 0
    assert checked(fixed) == {}
    loaded = hf.AutoModelForCausalLM.from_pretrained(fixed)
    assert loaded.config.pad_token_id == loaded.generation_config.pad_token_id == 3
