import json
import socket

import pytest
import torch
import transformers

from trainer_callbacks.estimate import estimate
from trainer_plugins import load_reports, profile
from trainer_plugins.cli import main

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA = {"model_type": "llama", "vocab_size": 96, "num_key_value_heads": 2, **SIZES}
HALVES = {"d_model": 32, "vocab_size": 96, "pad_token_id": 0, "decoder_start_token_id": 0} | {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 64))
}
TOKENS = torch.zeros(2, 8, dtype=torch.long)
TEXT = {"input_ids": TOKENS, "labels": TOKENS}
CASES = {
    "LlamaForCausalLM": (LLAMA, TEXT),
    "BertForMaskedLM": ({"model_type": "bert", "vocab_size": 96, **SIZES}, TEXT),
    "BartForConditionalGeneration": ({"model_type": "bart", **HALVES}, TEXT),
    "ViTForImageClassification": (
        {"model_type": "vit", "image_size": 16, "patch_size": 8, **SIZES},
        {"pixel_values": torch.zeros(2, 3, 16, 16), "labels": TOKENS[:, 0]},
    ),
    "WhisperForConditionalGeneration": (
        {"model_type": "whisper", "num_mel_bins": 4, "max_source_positions": 6, **HALVES},
        {"input_features": torch.zeros(2, 4, 12), "labels": TOKENS},
    ),
    "MixtralForCausalLM": (LLAMA | {"model_type": "mixtral", "num_local_experts": 4}, TEXT),
}


@pytest.fixture
def saved(tmp_path):
    def save(settings, encoding="utf-8"):
        (tmp_path / "config.json").write_text(json.dumps(settings), encoding=encoding)
        return str(tmp_path / "config.json")

    return save


def flops(report):
    return {(row["layer"], row["phase"]): row["flops"] for row in report.layers() if row["flops"]}


@pytest.mark.parametrize("name", CASES)
def test_an_estimate_has_the_flops_and_parameters_of_a_real_step(saved, name):
    settings, inputs = CASES[name]
    if name.startswith("Mixtral") and transformers.__version__.startswith("4."):
        with pytest.raises(ValueError, match="depends on tensor values"):
            estimate(saved(settings), batch_size=2, seq_len=8)
        return
    model = getattr(transformers, name)(transformers.AutoConfig.for_model(**settings))
    real = profile(model, lambda: model(**inputs).loss.backward(), window=0, strict=True)

    dry = estimate(saved(settings), batch_size=2, seq_len=8)
    assert dry.data.layers[0].type == name
    assert flops(dry) == flops(real)
    assert dry.memory()[0]["param_bytes"] == 4 * sum(parameter.numel() for parameter in model.parameters())
    assert dry.totals()["retained_bytes"] == pytest.approx(real.totals()["retained_bytes"], rel=0.1)
    assert (dry.step_us, dry.totals()["host_us"], dry.uncounted_ops) == (None, None, [])


def test_gpt_j_6b_takes_the_flops_worked_out_by_hand(saved, capsys):
    arguments = ["--batch-size", "1", "--seq-len", "2048", "--optimizer", "none", "--format", "json"]
    assert main(["estimate", saved({"model_type": "gptj"}), *arguments]) == 0
    [row] = [row for row in json.loads(capsys.readouterr().out) if (row["layer"], row["phase"]) == ("", "forward")]
    tokens, width = 2048, 4096
    block = 2 * tokens * 12 * width**2 + 4 * tokens**2 * width
    assert row["flops"] == 28 * block + 2 * tokens * width * 50_400 == pytest.approx(2.586e13, rel=1e-3)


def test_options_change_the_memory_as_they_would_in_training(saved):
    plain = estimate(saved(LLAMA), seq_len=64)
    weights = plain.memory()[0]["param_bytes"]
    assert plain.memory()[0]["optimizer_bytes"] == pytest.approx(2 * weights, rel=0.01)

    lean = estimate(saved(LLAMA), seq_len=64, dtype="bf16", checkpointing=True, optimizer="sgd")
    assert (lean.memory()[0]["param_bytes"], lean.memory()[0]["optimizer_bytes"]) == (weights / 2, 0)
    assert lean.totals("recompute")["flops"] > 0 == plain.totals("recompute")["flops"]

    mixed = estimate(saved(LLAMA), seq_len=64, autocast="bfloat16", attention="eager")
    assert mixed.memory()[0]["param_bytes"] == weights
    assert {row["outputs"][0]["dtype"] for row in mixed.ops() if row["op"] == "aten.mm.default"} == {"bfloat16"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_folder_prints_a_tree_and_saves_a_report(saved, tmp_path, capsys, encoding):
    saved(LLAMA | {"torch_dtype": "bfloat16", "max_position_embeddings": 4}, encoding)
    assert main(["estimate", str(tmp_path), "--seq-len", "8", "--log-dir", str(tmp_path / "run")]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert all(part in printed for part in ("layers.0-1 ×2", "bfloat16 weights", "more than the 4 positions"))
    assert [report.context.source for report in load_reports(tmp_path / "run")] == ["estimate"]


@pytest.mark.parametrize(("kind", "status"), [("llama", 0), ("custom", 2)])
def test_code_that_a_config_names_is_never_run(saved, tmp_path, capsys, kind, status):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    saved(LLAMA | {"model_type": kind, "auto_map": auto_map, "attn_implementation": "not-an-implementation"})
    assert main(["estimate", str(tmp_path), "--seq-len", "4"]) == status
    assert "remote code" in " ".join("".join(capsys.readouterr()).split())
    assert not (tmp_path / "ran").exists()


def test_a_model_with_hub_kernels_is_estimated_without_the_network(saved, monkeypatch):
    lookups = []

    def refuse(*address, **_):
        lookups.append(address)
        raise RuntimeError("no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    report = estimate(
        saved({"model_type": "mamba", "vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 1}), seq_len=4
    )
    assert flops(report)["lm_head", "forward"] == 2 * 4 * 32 * 96
    assert lookups == []


@pytest.mark.parametrize(
    ("settings", "options", "cause"),
    [
        ({"hidden_size": 4}, [], "no model_type"),
        ([1], [], "no JSON object"),
        ({"model_type": "nonesuch"}, [], "'nonesuch'"),
        (LLAMA | {"num_hidden_layers": 10**9}, [], "limit is 2048"),
        (LLAMA | {"hidden_size": "wide"}, [], "config.json"),
        (LLAMA | {"intermediate_size": -1}, [], "negative"),
        (LLAMA, ["--dtype", "int8"], "'int8'"),
        (LLAMA, ["--optimizer", "lion"], "'lion'"),
        (LLAMA, ["--batch-size", "0"], "--batch-size"),
    ],
)
def test_bad_input_exits_2_with_one_line(saved, capsys, settings, options, cause):
    assert main(["estimate", saved(settings), *options]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line


def test_a_missing_or_broken_file_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"has no config\.json"):
        estimate(str(tmp_path))
    with pytest.raises(ValueError, match="does not exist"):
        estimate(str(tmp_path / "config.json"))
    (tmp_path / "config.json").write_text('{"model_type": ')
    with pytest.raises(ValueError, match=r"config\.json is not a model config.*line 1"):
        estimate(str(tmp_path))


def test_multiple_choice_runs_four_sequences_for_each_example(saved):
    settings = {"model_type": "bert", "vocab_size": 96, **SIZES}
    choices = estimate(saved(settings | {"architectures": ["BertForMultipleChoice"]}), batch_size=1, seq_len=8)
    plain = estimate(saved(settings), batch_size=4, seq_len=8)
    assert flops(choices)["bert.encoder", "forward"] == flops(plain)["bert.encoder", "forward"]


def test_a_sequence_that_the_model_cannot_take_is_named(saved):
    with pytest.raises(ValueError, match="600 tokens are more than the 512 positions"):
        estimate(saved({"model_type": "bert", "vocab_size": 96, **SIZES}), seq_len=600)


def test_only_attention_that_every_device_leaves_unfused_is_a_finding(saved):
    config = saved({"model_type": "bert", "vocab_size": 96, **SIZES})
    assert estimate(config, attention="sdpa").findings() == []
    (finding,) = estimate(config, attention="eager").findings()
    assert "CPU" not in finding["message"]
