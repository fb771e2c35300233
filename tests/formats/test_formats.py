import contextlib
import json
import shutil
import struct
import sys

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support import tiny

import treadle
from treadle import LLM, TreadleError
from treadle.formats import open_checkpoint
from treadle.formats.identity import Identity
from treadle.load.plan import LoadPlan
from treadle.load.quantization import quantized
from treadle.measure.facts import model_facts
from treadle.options import LoadOptions
from treadle.util.pinned_file import PinnedFile
from treadle.weights.spans import Span

Kind = gguf.GGMLQuantizationType
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def logits(model, **options):
    with LLM(model, device="reference", **options) as llm:
        return llm.session().feed(tiny.some_tokens(9)).logits


def hashes(checkpoint):
    identity = Identity(checkpoint.stored)
    return identity.sample(), identity.digest(threads=2)


def pinned(path):
    with path.open("rb") as file:
        return PinnedFile(path, file)


@pytest.fixture
def sharded(tmp_path):
    tiny.llama().save_pretrained(tmp_path, max_shard_size="150KB")
    return tmp_path


@pytest.mark.parametrize(
    "kind", sorted({*tiny.GGML_TYPES, *gguf.quants._type_traits}), ids=lambda kind: kind.name
)
def test_blocks_decode_as_the_gguf_package_decodes_them(kind):
    expected = gguf.dequantize(tiny.random_blocks(kind, 5, 512), kind)
    np.testing.assert_array_equal(tiny.random_matrix(kind, 5, 512).dequantize(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_read_matrix_from_safetensors(tmp_path, dtype):
    weight = torch.randn(6, 10).to(dtype)
    save_file({"a.b.weight": weight}, tmp_path / "x.safetensors")
    matrix = treadle.read_matrix(tmp_path / "x.safetensors", "a.b").dequantize()
    assert matrix.dtype == np.float32
    np.testing.assert_array_equal(matrix, weight.float().numpy())
    with pytest.raises(TreadleError, match="no layer named c"):
        treadle.read_matrix(tmp_path / "x.safetensors", "c")


def test_read_matrix_from_gguf(tmp_path):
    model = tiny.llama()
    path = tiny.write_gguf(tmp_path / "m.gguf", model, lambda _: Kind.Q5_1)
    expected = model.model.layers[1].mlp.up_proj.weight.numpy()
    np.testing.assert_array_equal(treadle.read_matrix(path, "blk.1.ffn_up").dequantize(), expected)


@pytest.mark.parametrize(("bits", "kind"), [(4, Kind.Q4_0), (8, Kind.Q8_0)])
def test_quantizing_loses_less_than_ggmls_on_weights_with_outliers(bits, kind):
    values = np.random.default_rng(0).standard_t(4, (64, 256)).astype(np.float32)
    values[3] = 0
    ours = quantized(tiny.stored(values), bits).dequantize()
    theirs = gguf.dequantize(gguf.quantize(values, kind), kind)
    assert np.linalg.norm(ours - values) < np.linalg.norm(theirs - values)


def test_shards_give_the_same_model_whatever_lies_beside_them(sharded, tiny_folder):
    expected = logits(tiny_folder)
    np.testing.assert_array_equal(logits(sharded), expected)
    save_file({"tok_embeddings.weight": torch.ones(2)}, sharded / "consolidated.safetensors")
    index = sharded / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"x": "model-00001-of-00009.safetensors"}}))
    np.testing.assert_array_equal(logits(sharded), expected)
    index.unlink()
    np.testing.assert_array_equal(logits(sharded), expected)


def test_shards_that_are_numbered_from_zero_open_by_any_of_them(sharded, tiny_folder):
    """As gpt-oss's are, with the last one's number for their count."""
    shards = sorted(sharded.glob("*.safetensors"))
    for number, shard in enumerate(shards):
        shard.rename(sharded / f"model-{number:05}-of-{len(shards) - 1:05}.safetensors")
    for path in sharded, *sharded.glob("*.safetensors"):
        np.testing.assert_array_equal(logits(path), logits(tiny_folder))


def test_a_config_saved_by_an_editor_gives_the_same_model(folder, tiny_folder):
    config = folder / "config.json"
    config.write_text(config.read_text(), "utf-8-sig", newline="\r\n")
    np.testing.assert_array_equal(logits(folder), logits(tiny_folder))


@pytest.mark.parametrize("has_index", [True, False])
def test_a_missing_shard_is_named(sharded, has_index):
    shard = sorted(sharded.glob("*.safetensors"))[1]
    shard.unlink()
    if not has_index:
        (sharded / "model.safetensors.index.json").unlink()
    with pytest.raises(TreadleError, match=f"{shard.name} is missing"):
        LLM(sharded)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", None, "config.json is missing"),
        ("config.json", lambda data: data[:50], "not valid JSON"),
        ("config.json", lambda data: data.replace(b"\n}", b",}"), r"JSON .* line \d+.*correct it"),
        ("config.json", lambda data: data.replace(b"silu", b"\xe9"), "not UTF-8"),
        ("model.safetensors", None, "no model's weights"),
        ("model.safetensors", lambda _: LFS_POINTER, "Git LFS pointer"),
        ("model.safetensors", lambda _: b"", "damaged or incomplete"),
        ("model.safetensors", lambda data: data[:100], "damaged or incomplete"),
        ("model.safetensors", lambda data: data[:-1], "ends before the tensor"),
    ],
)
def test_a_broken_folder_is_refused(folder, name, change, message):
    path = folder / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(TreadleError, match=message):
        LLM(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: LFS_POINTER, "Git LFS pointer"),
        (lambda _: b"<html>", "not a GGUF file"),
        (lambda data: data[:300], "cut short"),
        (lambda data: data[:4] + data[7:3:-1] + data[8:], "big-endian"),
        (lambda data: data.replace(b"blk.1.attn_q", b"blk.0.attn_q"), "the same name"),
        (lambda data: data[:-100], "ends before the tensor"),
        (lambda data: data.replace(b"llama", b"llamb"), "architecture 'llamb' is not supported"),
    ],
)
def test_a_broken_gguf_is_refused(tmp_path, change, message):
    path = tiny.write_gguf(tmp_path / "m.gguf", tiny.llama())
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(TreadleError, match=message):
        LLM(path)


def test_a_gguf_keeps_its_penalty_and_its_yarn_settings(tmp_path):
    def extra(writer):
        writer.add_float32("general.sampling.penalty_repeat", 1.25)
        writer.add_bool("llama.rope.scaling.yarn_truncate", False)

    model = open_checkpoint(tiny.write_gguf(tmp_path / "m.gguf", tiny.llama(), extra=extra))
    assert model.generation_config == {"repetition_penalty": 1.25}
    assert model.config["rope_parameters"]["truncate"] is False


def test_odd_safetensors_matter_only_where_they_are_used(folder, tiny_folder):
    tensors = load_file(path := tiny_folder / "model.safetensors")
    odd = torch.zeros(0, 4), torch.zeros(64, dtype=torch.float64), torch.zeros(3, dtype=torch.bool)
    save_file(tensors | {f"visual.{n}": each for n, each in enumerate(odd)}, folder / path.name)
    np.testing.assert_array_equal(logits(folder), logits(tiny_folder))
    for each, message in zip(odd, ["impossible shape", "as F64", "as BOOL"], strict=True):
        save_file(tensors | {"model.norm.weight": each}, folder / path.name)
        with pytest.raises(TreadleError, match=message):
            LLM(folder)


def test_a_fingerprint_is_of_the_files_whatever_is_read_of_them(folder, sharded, monkeypatch):
    """Or a release that reads more of a model would refuse its saved sessions."""
    plain = hashes(open_checkpoint(folder))
    assert hashes(open_checkpoint(sharded)) == plain
    path = folder / "model.safetensors"
    save_file(load_file(path) | {"visual.weight": torch.ones(3)}, path)
    before = open_checkpoint(folder)
    monkeypatch.setattr("treadle.formats.hf.architectures.text_tensors", lambda _, tensors: tensors)
    after = open_checkpoint(folder)
    assert after.weights.unused > before.weights.unused
    assert hashes(after) == hashes(before) != plain


def test_closed_files_cannot_be_hashed(tiny_folder):
    (identity := Identity(open_checkpoint(tiny_folder).stored)).close()
    with pytest.raises(TreadleError, match="closed"):
        identity.digest(threads=1)


def test_an_unsupported_quantization_type_is_named(tmp_path):
    path = tiny.write_gguf(tmp_path / "m.gguf", tiny.llama(), lambda _: Kind.Q4_0)
    entry = b"output.weight" + struct.pack("<IQQ", 2, 64, 203)
    path.write_bytes(path.read_bytes().replace(entry + b"\x02", entry + b"\x09"))
    with pytest.raises(TreadleError, match="as Q8_1"):
        LLM(path)


def test_a_recoded_type_counts_at_its_larger_size(tmp_path):
    model = tiny.llama(hidden_size=256, intermediate_size=256)
    path = tiny.write_gguf(tmp_path / "m.gguf", model, lambda _: Kind.IQ2_XXS)
    facts = model_facts(LoadPlan(path, LoadOptions(device="cpu")))
    assert 4 < facts["layer_bits_per_weight"] < 8 * facts["weight_bytes"] / facts["parameters"]


def test_a_split_gguf_opens_by_any_part_and_names_a_missing_one(tmp_path, tiny_folder):
    tiny.write_gguf(tmp_path / "m.gguf", tiny.llama(), split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    for path in (first, second, tmp_path):
        np.testing.assert_array_equal(logits(path), logits(tiny_folder))
    shutil.copy(second, third)
    with pytest.raises(TreadleError, match="not part 3"):
        LLM(first)
    third.unlink()
    with pytest.raises(TreadleError, match=f"{third.name} is missing"):
        LLM(second)
    with pytest.raises(TreadleError, match="their names back"):
        LLM(first.rename(tmp_path / "renamed.gguf"))


@given(start=st.integers(0, 9000), length=st.integers(1, 9000))
def test_direct_reads_give_the_same_bytes_at_any_offset(tiny_folder, start, length):
    content = (path := tiny_folder / "model.safetensors").read_bytes()
    span = Span(pinned(path), "end", len(content) - start - length, start + length, is_direct=True)
    assert span.read(0, length).tobytes() == content[span.offset :][:length]


@pytest.mark.skipif(sys.platform != "linux", reason="it plays the other systems")
@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_direct_reads_on_other_systems(tiny_folder, monkeypatch, system):
    path, commands = tiny_folder / "config.json", []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        patch.delattr("os.O_DIRECT" if system == "darwin" else "os.preadv")
        patch.setattr("fcntl.F_NOCACHE", 48, raising=False)
        patch.setattr("fcntl.fcntl", lambda _, *command: commands.append(command))
        data = Span(pinned(path), "any", 3, 9, is_direct=True).read(0, 9)
    assert data.tobytes() == path.read_bytes()[3:12]
    assert commands == [(48, 1)] * (system == "darwin")


def test_a_named_safetensors_file_is_the_one_loaded(folder, tiny_folder):
    tensors = load_file(folder / "model.safetensors")
    save_file(
        tensors | {"lm_head.weight": 2 * tensors["lm_head.weight"]}, folder / "other.safetensors"
    )
    np.testing.assert_array_equal(logits(folder / "other.safetensors"), 2 * logits(tiny_folder))


def test_a_header_of_too_many_values_is_refused(tmp_path):
    header = b"GGUF" + struct.pack("<IQQQ1sIIQ", 3, 0, 1, 1, b"k", 9, 1, 5_000_000)
    (tmp_path / "m.gguf").write_bytes(header + bytes(5_000_000))
    with pytest.raises(TreadleError, match="more than 4194304 values"):
        LLM(tmp_path / "m.gguf")


def test_a_folder_means_its_only_gguf(tmp_path):
    path = tiny.write_gguf(tmp_path / "a.gguf", tiny.llama())
    np.testing.assert_array_equal(logits(tmp_path), logits(path))
    shutil.copy(path, tmp_path / "b.gguf")
    with pytest.raises(TreadleError, match=r"a\.gguf, b\.gguf"):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "t5"}, "architecture 't5' is not supported"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"eos_token_id": [1, "2"]}, "eos_token_id"),
        ({"intermediate_size": 128}, "has shape"),
        ({"num_hidden_layers": 1}, "no place for model.layers.1"),
        ({"num_hidden_layers": 10**9}, "lack the tensor model.layers.2"),
        ({"attention_bias": True}, r"lack the tensor .*q_proj\.bias"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "'spiral' is not supported"),
        ({"rope_parameters": {"rope_theta": 10**400}}, "rope_theta"),
        ({"frequency_divisors": ["a"] * 8}, "frequency_divisors"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": "fp8"}, "quantization_config"),
        (
            {"quantization_config": {"quant_method": "compressed-tensors", "format": "nvfp4-pack"}},
            "nvfp4",
        ),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantization_config"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folder, settings, message):
    tiny.edit_json(folder / "config.json", **settings)
    with pytest.raises(TreadleError, match=message):
        LLM(folder)


def test_embeddings_are_tied_only_when_told_to(folder):
    tiny.edit_json(folder / "config.json", tie_word_embeddings=True)
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, folder / "model.safetensors")
    with_a_head = logits(folder)
    del tensors["lm_head.weight"]
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors")
    np.testing.assert_array_equal(logits(folder), with_a_head)
    tiny.edit_json(folder / "config.json", tie_word_embeddings=False)
    with pytest.raises(TreadleError, match="lack the tensor lm_head"):
        LLM(folder)


@pytest.fixture(scope="module", params=["m.gguf", "model.safetensors", "config.json"])
def victim(request, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("mutated"), tiny.llama(num_hidden_layers=1)
    model.save_pretrained(folder)
    tiny.write_gguf(folder / "m.gguf", model, lambda _: Kind.Q4_0)
    return folder / request.param, (folder / request.param).read_bytes()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@given(st.lists(st.tuples(st.integers(0, 1200), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_mutated_header_is_refused_or_runs(victim, changes):
    path, content = victim[0], bytearray(victim[1])
    for place, value in changes:
        content[place % len(content)] = value
    path.write_bytes(content)
    with contextlib.suppress(TreadleError):
        assert np.isfinite(logits(path)).all()
