import argparse
import enum
import io
import json
import os
import random
import shutil
import sys
import types
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file

import recall
from recall.models.mamba2.loaders import megatron
from tests.helpers import edit_json, prose, random_ids, relative_error

SMALL = {
    "vocab_size": 1328,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_heads": 4,
    "head_dim": 16,
    "state_size": 16,
    "n_groups": 2,
    "chunk_size": 8,
}
IDS = random_ids(2, 21) % 300


def oracle(dtype=torch.float32, **options):
    """In FP32, with weights that `dtype` holds exactly."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.Mamba2ForCausalLM(transformers.Mamba2Config(**SMALL | options)).eval()
        for parameter in model.parameters():
            parameter.data = (parameter.data + 0.1 * torch.randn_like(parameter)).to(dtype).float()
    return model


def assert_matches(folder, model, **options):
    assert relative_error(recall.load(folder, "fp32", **options).logits(IDS), model(IDS).logits) < 1e-5


@pytest.fixture
def folder(tmp_path, base_folder):
    (tmp_path / "model").mkdir()
    shutil.copy(base_folder / "tokenizer.json", tmp_path / "model")
    return tmp_path / "model"


def write_state_spaces(folder, model, **changes):
    ssm = {"layer": "Mamba2", "d_state": 16, "headdim": 16, "ngroups": 2} | changes.pop("ssm", {})
    config = {"d_model": 32, "n_layer": 2, "vocab_size": 1321, "pad_vocab_size_multiple": 16, "ssm_cfg": ssm}
    (folder / "config.json").write_text(json.dumps(config | changes))
    tensors = {name.replace("embeddings", "embedding"): x for name, x in model.state_dict().items()}
    torch.save(tensors, folder / "pytorch_model.bin")


def write_megatron(folder, model, monkeypatch, fused=False, edit=lambda stored: None):
    module = types.ModuleType("megatron.core.enums")
    module.ModelType = enum.Enum("ModelType", ["encoder_or_decoder"], module=module.__name__)
    tensors = {"decoder.layers.0.mixer.in_proj._extra_state": None}
    for name, tensor in model.state_dict().items():
        name = name.replace("backbone.embeddings", "embedding.word_embeddings").replace("lm_head", "output_layer")
        name = name.replace("backbone.norm_f", "decoder.final_norm").replace("backbone.", "decoder.")
        if fused and name.endswith(("0.norm.weight", "1.norm.weight")):
            name = name.replace("norm.weight", "mixer.in_proj.layer_norm_weight")
        tensors[name] = tensor.bfloat16()
    stored = {
        "args": argparse.Namespace(num_layers=2, model_type=module.ModelType(1), params_dtype=torch.bfloat16),
        "rng_state": [{"np_rng_state": np.random.get_state(), "random_rng_state": random.getstate()}],
        "model": tensors,
    }
    edit(stored)
    (folder / megatron.CHECKPOINT).parent.mkdir(parents=True)
    with monkeypatch.context() as patch:
        for name in ("megatron", "megatron.core", module.__name__):
            patch.setitem(sys.modules, name, module)
        torch.save(stored, folder / megatron.CHECKPOINT)
    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose(0).split("\n\n")),
        model_writer=pieces,
        vocab_size=320,
        model_type="bpe",
        byte_fallback=True,
        minloglevel=2,
    )
    (folder / megatron.TOKENIZER).write_bytes(pieces.getvalue())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tie_word_embeddings": True, "residual_in_fp32": False, "layer_norm_epsilon": 1e-2},
        {"use_bias": True, "use_conv_bias": False, "conv_kernel": 2},
        {"hidden_size": 40, "num_heads": 1, "head_dim": 80, "n_groups": 1, "state_size": 256},
        {"expand": 3, "num_heads": 8, "head_dim": 12, "n_groups": 8, "conv_kernel": 6},
        {"time_step_limit": (0.02, 0.05)},
    ],
)
def test_hugging_face_options(folder, options):
    (model := oracle(**options)).save_pretrained(folder)
    assert_matches(folder, model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_shards_in_any_type(folder, dtype):
    oracle(dtype).to(dtype).save_pretrained(folder, max_shard_size="40KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert_matches(folder, oracle(dtype))


@pytest.mark.parametrize(("dtype", "error"), [("float16", 0.01), ("bfloat16", 0.05)])
def test_half_precision_activations_stay_close(folder, dtype, error):
    (model := oracle()).save_pretrained(folder)
    assert 0 < relative_error(recall.load(folder, dtype=dtype).logits(IDS), model(IDS).logits) < error


def test_time_step_min_is_no_floor(folder):
    model = oracle(time_step_min=0.1)
    for layer in model.backbone.layers:
        layer.mixer.dt_bias.data.fill_(-12)
    model.save_pretrained(folder)
    assert_matches(folder, model)


@pytest.mark.parametrize("limit", [[0, float("inf")], [0, {"__float__": "Infinity"}], [0.0, None], None])
def test_every_spelling_of_infinity(folder, limit):
    (model := oracle()).save_pretrained(folder)
    edit_json(path := folder / "config.json", time_step_limit=limit)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes() + b"\r\n")
    assert_matches(folder, model)


def test_the_keys_of_flash_linear_attention_are_honoured(folder):
    oracle().save_pretrained(folder)
    edit_json(folder / "config.json", dt_limit=[0, 0.02], norm_eps=1e-2, rmsnorm=True, norm_before_gate=False)
    assert_matches(folder, oracle(time_step_limit=(0.0, 0.02), layer_norm_epsilon=1e-2))


@pytest.mark.parametrize("tied", [True, False])
def test_state_spaces(folder, tied):
    model = oracle(torch.float16, tie_word_embeddings=tied, time_step_limit=(0.02, 0.05))
    write_state_spaces(
        folder, model.half(), ssm={"dt_limit": [0.02, 0.05]}, **({} if tied else {"tie_embeddings": False})
    )
    assert_matches(folder, model.float())


@pytest.mark.parametrize("fused", [False, True])
def test_megatron_with_sentencepiece(folder, monkeypatch, fused):
    write_megatron(folder, model := oracle(torch.bfloat16, state_size=128), monkeypatch, fused)
    assert_matches(folder, model)
    loaded = recall.load(folder)
    assert loaded.decode(loaded.encode("Ban 123 dor")) == "Ban 123 dor"
    assert loaded._base.tokenizer.continuation(loaded.encode("ban"), loaded.encode("dor")) == " dor"


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's table of mappings")
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_weights_stay_in_the_mapped_file(folder, file):
    model = oracle(tie_word_embeddings=True)
    write_state_spaces(folder, model) if file.endswith("bin") else model.save_pretrained(folder)
    loaded = recall.load(folder)
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(str(folder / file))]
    spans = [range(*(int(edge, 16) for edge in line.split()[0].split("-"))) for line in lines]
    assert all(any(p.data_ptr() in span for span in spans) for p in loaded._base.model.parameters())


def refused(folder, message):
    with pytest.raises(recall.RecallError, match=message):
        recall.load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "lacks the tensor"),
        ({"model_type": "nemotron_h"}, "but its config describes"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu' is not implemented"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"n_groups": 3}, "3 groups do not divide 4 heads"),
        ({"state_size": "many"}, "state_size='many'"),
        ({"time_step_limit": [1]}, "not a pair"),
        ({"rmsnorm": False}, "rmsnorm=False is not implemented"),
        ({"D_has_hdim": True}, "D_has_hdim=True is not implemented"),
        ({"rmsnorm": True, "norm_before_gate": True}, "norm_before_gate=True is not implemented"),
        ({"dt_limit": [0, 0.1], "time_step_limit": [0, 0.2]}, "dt_limit=.* contradicts"),
        ({"vocab_size": 100}, "more than the model's 100"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
        ({"num_hidden_layers": 3}, r"lacks the tensor backbone\.layers\.2\."),
        ({"use_conv_bias": False}, r"unexpected tensor backbone\.layers\.0\.mixer\.conv1d\.bias"),
        ({"conv_kernel": 3}, r"conv1d\.weight has shape \[128, 1, 4\], not \[128, 1, 3\]"),
    ],
)
def test_a_wrong_hugging_face_config_is_refused_by_name(folder, changes, message):
    oracle().save_pretrained(folder)
    edit_json(folder / "config.json", **changes)
    refused(folder, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ssm_cfg": {}}, "Mamba-1"),
        ({"attn_layer_idx": [1]}, "hybrid"),
        ({"d_intermediate": 64}, "d_intermediate=64"),
        ({"ssm": {"norm_before_gate": True}}, "norm_before_gate=True"),
        ({"ssm": {"d_ssm": 32}}, "d_ssm=32"),
        ({"ssm": {"novelty": 1}}, "unknown key novelty"),
    ],
)
def test_a_wrong_state_spaces_config_is_refused_by_name(folder, changes, message):
    write_state_spaces(folder, oracle(tie_word_embeddings=True), **changes)
    refused(folder, message)


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda s: s["model"].pop("decoder.layers.1.mixer.D"), r"lacks the tensor decoder\.layers\.1\.mixer\.D"),
        (lambda s: s["model"].update({"decoder.layers.1.mlp.linear_fc1.weight": torch.ones(1)}), "hybrid"),
        (lambda s: setattr(s["args"], "tensor_model_parallel_size", 2), "tensor_model_parallel_size=2"),
        (lambda s: s.update(extra=RunsCode()), "could run code"),
    ],
)
def test_a_wrong_megatron_file_is_refused_by_name(folder, monkeypatch, edit, message):
    write_megatron(folder, oracle(state_size=128), monkeypatch, edit=edit)
    refused(folder, message)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("value", "message"), [(torch.ones(4, dtype=torch.int8), "int8"), (torch.ones(4) / 0, "not finite")]
)
def test_unusable_values_are_refused(folder, value, message):
    oracle().save_pretrained(folder)
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {"backbone.layers.1.mixer.D": value}, folder / "model.safetensors")
    refused(folder, rf"layers\.1\.mixer\.D is .*{message}")


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.99])
def test_a_truncated_file_is_named(folder, file, share):
    model = oracle(tie_word_embeddings=True)
    write_state_spaces(folder, model) if file.endswith("bin") else model.save_pretrained(folder)
    os.truncate(folder / file, int((folder / file).stat().st_size * share))
    refused(folder, f"{file} is .*truncated")


def test_places_that_hold_no_model(folder):
    refused(folder, "neither config.json nor")
    refused(folder / "absent", "neither a folder nor a hub id")


def test_a_hub_id_is_read_at_one_commit(folder, tmp_path, monkeypatch):
    (model := oracle()).save_pretrained(folder, max_shard_size="100KB")
    snapshot, asked = shutil.copytree(folder, tmp_path / "snapshots" / "c0ffee"), []

    class AbsentError(huggingface_hub.errors.RemoteEntryNotFoundError):
        def __init__(self):
            pass

    def download(repository, file, revision):
        asked.append((repository, revision))
        if repository != "lab/model":
            raise OSError("Repository Not Found")
        if not (snapshot / file).exists():
            raise AbsentError
        return str(snapshot / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_matches("lab/model", model, revision="v1")
    assert asked[0] == ("lab/model", "v1")
    assert set(asked[1:]) == {("lab/model", "c0ffee")}
    refused("lab/other", "could not be fetched from the hub: Repository Not Found")


def test_offline_a_hub_id_is_read_from_the_cache(folder, tmp_path, monkeypatch):
    (model := oracle()).save_pretrained(folder, max_shard_size="100KB")
    cached = tmp_path / "cache/models--lab--model"
    shutil.copytree(folder, cached / "snapshots" / ("c" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("c" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cached.parent))
    assert_matches("lab/model", model)
    refused("lab/other", "could not be fetched")
