"""Model folders: old, sharded, damaged and half-written ones."""

import http.server
import json
import os
import shutil
import subprocess
import sys
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

import fastlm
from fastlm.models import checkpoint
from tests.models.oracle import assert_close, our_copy, padded_batch, their_model, tiny


@pytest.fixture
def folder(tmp_path):
    tiny(fastlm.BERT).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


def test_old_names_and_a_byte_order_mark_load(folder):
    expected = fastlm.BERT.from_pretrained(folder).state_dict()

    def old(name):
        return name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    edit_weights(folder, lambda weights: {old(name): tensor for name, tensor in weights.items()})
    (folder / "config.json").write_bytes(b"\xef\xbb\xbf" + (folder / "config.json").read_bytes())
    assert_close(fastlm.BERT.from_pretrained(folder).state_dict(), expected)


def test_sharded_half_precision_weights_load(tmp_path):
    theirs, (ids, _, _) = their_model("GPT2LMHeadModel").half(), padded_batch()
    theirs.save_pretrained(tmp_path, max_shard_size="5KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_close(fastlm.GPT.from_pretrained(tmp_path)(ids).logits, theirs.float()(ids).logits)


def test_an_output_matrix_of_its_own_is_used_whatever_the_config_says(tmp_path):
    theirs, (ids, _, _) = their_model("GPT2LMHeadModel", tie_word_embeddings=False), padded_batch()
    theirs.save_pretrained(tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    assert_close(fastlm.GPT.from_pretrained(tmp_path)(ids).logits, theirs(ids).logits)


@pytest.mark.parametrize(
    "name",
    [
        "bert.encoder.layer.0.attention.self.key.weight",
        "bert.embeddings.LayerNorm.bias",
        "cls.predictions.bias",
    ],
)
def test_a_missing_weight_is_named(folder, name):
    edit_weights(folder, lambda weights: {key: tensor for key, tensor in weights.items() if key != name})
    with pytest.raises(ValueError, match=f"lacks the weight {name}"):
        fastlm.BERT.from_pretrained(folder)


def test_a_tagger_leaves_a_spare_pooler_behind(tmp_path):
    their_model("BertForTokenClassification").save_pretrained(tmp_path)
    pooler = {"bert.pooler.dense.weight": torch.ones(16, 16), "bert.pooler.dense.bias": torch.ones(16)}
    edit_weights(tmp_path, lambda weights: weights | pooler)
    model, (ids, _, _) = fastlm.BERT.from_pretrained(tmp_path), padded_batch()
    model(ids, labels=ids % 2).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_a_missing_head_is_an_error_when_used(tmp_path):
    model, (ids, _, _) = our_copy(their_model("BertModel"), tmp_path), padded_batch()
    out = model(ids)
    assert out.pooler_output.shape == (3, 16)
    for use in (
        lambda: out.logits,
        lambda: out.next_sentence_logits,
        lambda: out.start_logits,
        lambda: model(ids, labels=ids),
        lambda: model(ids, next_sentence_label=ids[:, 0]),
    ):
        with pytest.raises(ValueError, match=r"no trained .*head"):
            use()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "llama"),
        ({"architectures": ["BertForSomethingElse"]}, "BertForSomethingElse"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"is_decoder": True}, "is_decoder"),
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"fastlm_format": 2}, "upgrade"),
        ({"fastlm_format": "1"}, "must be an integer"),
        ({"tie_word_embeddings": "false"}, "tie_embeddings must be"),
        ({"num_hidden_layers": 10**7}, "10,000,000 layers"),
        ({"num_hidden_layers": 1}, "go on to bert.encoder.layer.1"),
        ({"vocab_size": 10**12}, "vocab_size"),
        ({"hidden_size": 2**24}, "config asks for"),
        ({"hidden_size": "16"}, "width"),
        ({"num_attention_heads": 5}, "5 heads"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(ValueError, match=message):
        fastlm.BERT.from_pretrained(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_cut_or_absent_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        fastlm.BERT.from_pretrained(folder)
    (folder / name).unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {name}"):
        fastlm.BERT.from_pretrained(folder)


def test_a_mistyped_name_and_a_missing_network_are_told_apart(tmp_path):
    class NoModels(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

    script = (
        "from fastlm.models.checkpoint import resolve\nfrom huggingface_hub import constants\n"
        "for constants.HF_HUB_OFFLINE in (False, True):\n"
        "    try: resolve('someone/gtp2')\n    except OSError as error: print(error)"
    )
    with http.server.HTTPServer(("127.0.0.1", 0), NoModels) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "no_proxy": "*",
        }
        printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | hub, text=True)
        server.shutdown()
    mistyped, offline = printed.split("\n", 1)
    assert "check its spelling" in mistyped
    assert "check the network" in offline
    with pytest.raises(FileNotFoundError, match="no folder"):
        checkpoint.resolve(str(tmp_path / "absent"))


def test_the_tokenizer_travels_after_its_folder_has_gone(folder, tmp_path):
    (folder / "vocab.txt").write_bytes(b"[PAD]\r\n")
    model = fastlm.BERT.from_pretrained(folder)
    shutil.rmtree(folder)
    model.save_pretrained(tmp_path / "copy")
    assert (tmp_path / "copy" / "vocab.txt").read_bytes() == b"[PAD]\r\n"
    assert len({path.stat().st_mode for path in (tmp_path / "copy").iterdir()}) == 1


def test_a_failed_save_leaves_the_folder_as_it_was(folder, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    before = {path: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr(checkpoint, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        tiny(fastlm.GPT).save_pretrained(folder)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_loading_and_saving_draw_no_random_numbers_and_take_options(folder):
    state = torch.get_rng_state()
    model = fastlm.BERT.from_pretrained(folder, dtype=torch.bfloat16, dropout=0.3)
    model.save_pretrained(folder)
    assert torch.equal(torch.get_rng_state(), state)
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}
    assert fastlm.BERT.from_pretrained(folder).blocks[0].attention_dropout == 0.3
