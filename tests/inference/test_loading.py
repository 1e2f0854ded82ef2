import json
import shutil

import pytest
import torch
import torch.nn.functional as F

import fastlm
from fastlm.text.tokenizer_files import read_tokenizer
from tests.inference.tiny import TEXTS

TASKS = {
    "generate": lambda lm: lm.generate("a", 2),
    "perplexity": lambda lm: lm.perplexity("the cat sat"),
    "fill": lambda lm: lm.fill("a [MASK]"),
    "correct": lambda lm: lm.correct("the cat"),
    "predict": lambda lm: lm.predict(["a"]),
}


@pytest.mark.parametrize(
    ("architecture", "able"),
    [
        ("BertModel", []),
        ("BertForMaskedLM", ["fill", "correct"]),
        ("BertForSequenceClassification", ["predict"]),
        ("GPT2LMHeadModel", ["generate", "perplexity"]),
        ("GPT2ForSequenceClassification", ["predict"]),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int8"])
def test_each_precision_does_the_tasks_it_has_heads_for_and_no_others(saved, architecture, able, dtype):
    folder = saved(architecture, initializer_range=0.1).folder
    exact, lm = fastlm.load(folder, "cpu"), fastlm.load(folder, "cpu", dtype)
    vectors = lm.embed(TEXTS)
    assert vectors.dtype == torch.float32
    assert F.cosine_similarity(vectors, exact.embed(TEXTS)).min() > 0.999
    assert getattr(torch, dtype) in {x.dtype for x in lm.model.blocks.state_dict().values()}
    for name, task in TASKS.items():
        if name in able:
            assert type(task(lm)) is type(task(exact))
        else:
            with pytest.raises(ValueError, match="no trained head"):
                task(lm)


def test_a_published_elmo_has_no_heads_and_no_int8(shared_data):
    lm = fastlm.load(shared_data / "elmo")
    for task in TASKS.values():
        with pytest.raises(ValueError, match="no trained head"):
            task(lm)
    with pytest.raises(ValueError, match="int8 is for GPT and BERT"):
        fastlm.load(shared_data / "elmo", dtype="int8")


@pytest.mark.parametrize(
    ("architecture", "family"), [("BertModel", "bert"), ("GPT2Model", "gpt2"), ("RobertaModel", "roberta")]
)
def test_the_older_vocabulary_files_give_the_same_tokens(saved, tmp_path, architecture, family):
    theirs = saved(architecture).tokenizer
    theirs.backend_tokenizer.model.save(str(tmp_path))
    files = {path.name: path.read_bytes().replace(b"\n", b"\r\n") for path in tmp_path.iterdir()}
    pair = f"Thé CATS 苹果{theirs.unk_token} sat", "the\tcat's"
    assert read_tokenizer(files, family).encode(*pair).ids == theirs(*pair).input_ids
    files["added_tokens.json"] = json.dumps({"zebra": len(theirs)}).encode()
    assert len(theirs) in read_tokenizer(files, family).encode("a zebra").ids


def test_a_cased_vocabulary_keeps_case():
    files = {
        "vocab.txt": b"[UNK]\n[CLS]\n[SEP]\na\nA\n",
        "tokenizer_config.json": b'{"do_lower_case": false}',
    }
    assert read_tokenizer(files, "bert").encode("A a").ids == [1, 4, 3, 2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", None, "has no tokenizer"),
        ("tokenizer.json", "{", "tokenizer.json cannot be used"),
        ("tokenizer_config.json", "[]", "tokenizer_config.json is damaged"),
        ("config.json", None, "config.json"),
        ("config.json", '{"model_type": "t5"}', "model_type 't5'"),
        ("model.safetensors", "cut short", "damaged or incomplete"),
    ],
)
def test_a_damaged_folder_gets_a_message_that_names_the_file(saved, tmp_path, name, content, message):
    folder = shutil.copytree(saved("BertModel").folder, tmp_path / "m")
    (folder / name).unlink() if content is None else (folder / name).write_text(content)
    with pytest.raises((ValueError, OSError), match=message):
        fastlm.load(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int4"}, "dtype must be"),
        ({"device": "gpu"}, "not a device"),
        ({"device": "cuda:99"}, "no device"),
    ],
)
def test_bad_options_are_refused_before_any_download(options, message):
    with pytest.raises(ValueError, match=message):
        fastlm.load("./absent", **options)


def test_a_missing_value_among_the_texts_is_named(saved):
    with pytest.raises(TypeError, match="text 2 must be a string, not float"):
        fastlm.load(saved("BertModel").folder).embed(["a", float("nan")])


@pytest.mark.parametrize("architecture", ["GPT2LMHeadModel", "BertForMaskedLM"])
def test_int8_leaves_no_float_copy_of_a_block_and_keeps_the_logits(saved, architecture):
    folder, ids = saved(architecture, initializer_range=0.1).folder, torch.arange(5, 20)[None]
    exact, rounded = (fastlm.load(folder, "cpu", dtype).model for dtype in ("float32", "int8"))
    assert {x.dtype for x in rounded.blocks.state_dict().values() if x.dim() == 2} == {torch.int8}
    with torch.no_grad():
        assert (rounded(ids).logits - exact(ids).logits).norm() < 0.03 * exact(ids).logits.norm()


@pytest.mark.parametrize("value", [10**30, 10**7, -2, 1.5, True, "a", [[1]]])
def test_an_absurd_number_in_a_config_is_refused_in_a_short_line(saved, tmp_path, value):
    fastlm.ELMo(hidden_size=8, projection_size=4, filters=[(1, 4)]).save_pretrained(tmp_path / "elmo")
    shutil.copytree(saved("GPT2LMHeadModel").folder, tmp_path / "gpt")
    ids = " bos_token_id eos_token_id" if value != 10**7 else ""
    keys = {
        "elmo": "layers highways hidden_size projection_size max_characters vocab_size filters",
        "gpt": "n_layer n_embd n_head n_positions vocab_size" + ids,
    }
    for name, names in keys.items():
        path = tmp_path / name / "config.json"
        config = json.loads(path.read_text())
        for key in names.split():
            path.write_text(json.dumps(config | {key: value}))
            with pytest.raises(ValueError, match=r"^.{,500}$"):
                fastlm.load(path.parent)


def test_the_home_of_an_unknown_user_is_a_missing_folder():
    with pytest.raises(FileNotFoundError, match="no folder"):
        fastlm.load("~nobody-at-all/model")
