"""`treadle convert`, on small random models."""

import json
import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import families, heads, rwkvs, seeing, tiny, vision
from support.changes import late_change
from support.ties import without_ties
from threadpoolctl import threadpool_info, threadpool_limits
from tokenizers import Tokenizer, models, pre_tokenizers

from treadle import LLM, TreadleError, read_matrix
from treadle.cli.main import main
from treadle.load.plan import LoadPlan
from treadle.options import LoadOptions
from treadle.quantize import gpu, measuring, output, targets
from treadle.quantize.blocks import LoadedBlock
from treadle.quantize.converting import Recipe, convert
from treadle.quantize.grouped import ScaleSearch, trials_for
from treadle.quantize.hessians import ldl_lower, ldlq
from treadle.quantize.output import load_arrays
from treadle.weights.rounding import levels_of, rotated_coding

OPTIONS = LoadOptions(device="reference", length=32)
TOKENS = tiny.some_tokens(32)
WORDS = [f"w{number}" for number in range(tiny.SETTINGS["vocab_size"] - 1)]
# A random gated delta layer's output may nearly vanish, and then its norm magnifies any rounding.
STEADY = {"rms_norm_eps": 0.01}


def with_tokenizer(folder):
    tokenizer = Tokenizer(models.WordLevel({w: n for n, w in enumerate([*WORDS, "\n"])}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "removed")
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_bytes(" ".join(np.random.default_rng(0).choice([*WORDS, "\n"], 1000)).encode())
    return path


@pytest.fixture
def model(folder):
    return with_tokenizer(folder)


@pytest.fixture
def converted(tmp_path, text):
    def run(source, name="out", options=OPTIONS, **recipe):
        recipe = {
            "bits": None if "size" in recipe else 4,
            "calibration": text,
            "windows": 8,
        } | recipe
        convert(source, tmp_path / name, Recipe(**recipe), options)
        return tmp_path / name

    return run


def graph_of(path, **options):
    return LoadPlan(path, LoadOptions(device="reference", **options)).graph


def logits_of(path, device="reference", tokens=TOKENS, **options):
    return tiny.run_graph(graph_of(path, **options), tokens, device, cuts=[28, 29])


def error_of(path, source, **options):
    """The worst row's error."""
    tokens = without_ties(graph_of(source), TOKENS, margin=0.1)
    return tiny.error(logits_of(path, tokens=tokens, **options), logits_of(source, tokens=tokens))


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    "family",
    families.breadth(
        ["gemma4_text small", "rwkv 7"], [*families.FAMILIES, "ministral3", "rwkv 4", "rwkv 6"]
    ),
)
def test_every_architecture_converts(tmp_path, converted, family):
    source = tmp_path / "source"
    if family.startswith("rwkv"):
        source = rwkvs.write_pth(tmp_path / "m.pth", rwkvs.checkpoint(family[-1], layers=2))
        result = converted(source, bits=8, calibration=None, windows=1)
    else:
        families.model_of(family, **STEADY).save_pretrained(source)
        result = converted(with_tokenizer(source), bits=8, windows=1)
    assert 1e-4 < error_of(result, source) < 3 * error_of(source, source, quant="q8")


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v3"])
def test_the_cpu_runs_converted_experts_and_blocks(tmp_path, converted, family):
    # With all experts chosen, rounding cannot tip the choice.
    every = {"num_experts_per_tok": 6, "n_routed_experts": 6, "n_group": 1, "topk_group": 1}
    model = families.model_of(family, qk_nope_head_dim=32, **every, **STEADY)
    model.save_pretrained(tmp_path / "source")
    result = converted(with_tokenizer(tmp_path / "source"), bits=4.5, head_bits=4, windows=2)
    assert tiny.error(logits_of(result, "cpu"), logits_of(result)) < 0.1


@pytest.mark.exhaustive
@pytest.mark.usefixtures("wrong_decode")
def test_a_wrong_decode_step_fails_that_test(tmp_path, converted):
    with pytest.raises(AssertionError):
        test_the_cpu_runs_converted_experts_and_blocks(tmp_path, converted, "deepseek_v3")


@pytest.mark.parametrize("family", families.breadth(["qwen3"], ["gemma4_text experts", "gpt_oss"]))
def test_exl3_has_a_layer_for_each_expert_and_for_a_tied_head(tmp_path, converted, family):
    one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    families.model_of(family, **one_layer).save_pretrained(source := tmp_path / "source")
    result = converted(with_tokenizer(source), format="exl3", size=1_000_000, windows=2)
    assert sum(map(len, files_of(result).values())) <= 1_000_000
    tensors = load_file(result / "model.safetensors")
    assert {"model.embed_tokens.weight", "lm_head.trellis"} <= tensors.keys()
    settings = json.loads((result / "config.json").read_text())["quantization_config"]
    assert settings["codebook"] == "mul1" and "version" in settings
    assert error_of(result, source) < 0.06


def test_a_gpu_measures_what_the_cpu_does(tmp_path, converted, monkeypatch):
    """With experts and blocks. Under Triton's interpreter, torch runs on the CPU."""
    families.model_of("deepseek_v3").save_pretrained(source := tmp_path / "source")
    fetched, kinds = gpu.fetched, set()
    monkeypatch.setattr(gpu, "fetched", lambda x: kinds.add(type(x).__name__) or fetched(x))
    for device in "cuda", "cpu":
        kinds.clear()
        options, kept = LoadOptions(device=device, length=32), tmp_path / device
        converted(with_tokenizer(source), f"{device}-out", options, measurement=kept, windows=2)
        assert kinds == {"Tensor" if device == "cuda" else "ndarray"}
    for path in [*kept.glob("moments-*"), kept / "sensitivities"]:
        theirs = load_arrays(tmp_path / "cuda" / path.name)
        for name, ours in load_arrays(path).items():
            np.testing.assert_allclose(theirs[name], ours, atol=2e-3 * np.abs(ours).max())


@pytest.mark.parametrize("name", ["model.layers.0.mlp.up_proj.weight", "lm_head.weight"])
def test_weights_that_are_not_finite_are_refused(model, converted, name):
    tensors = load_file(model / "model.safetensors")
    tensors[name][0, 0] = np.nan
    save_file(tensors, model / "model.safetensors")
    with pytest.raises(TreadleError, match="not finite"):
        converted(model, windows=1)


def test_a_gguf_file_keeps_its_tokenizer_and_template(tmp_path, converted):
    def vocabulary(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(["<unk>", "<s>", "</s>", *(f"▁{word}" for word in WORDS[:200])])
        writer.add_token_scores([0.0] * 203)
        writer.add_chat_template("w7 {{ messages[0].content }}")

    source = tiny.write_gguf(tmp_path / "m.gguf", tiny.llama(), extra=vocabulary)
    result = converted(source, bits=8, calibration=None, windows=1)
    assert error_of(result, source) < 0.06
    chat = [{"role": "user", "content": "w1 w22"}]
    with LLM(result, device="reference") as ours, LLM(source, device="reference") as theirs:
        assert ours.tokenizer.encode_chat(chat) == theirs.tokenizer.encode_chat(chat)


def test_rates_and_sizes_are_met_from_one_measurement(model, converted, tmp_path, monkeypatch):
    kept = {"measurement": tmp_path / "measured"}
    errors = [error_of(converted(model, "least", bits=2, **kept), model)]
    monkeypatch.delattr(LoadedBlock, "run")
    for bits in (3.3, 4.7, 6.1):
        result = converted(model, str(bits), bits=bits, head_bits=8, **kept)
        tensors = load_file(result / "model.safetensors")
        layers = [t.nbytes for name, t in tensors.items() if "_proj" in name]
        assert bits - 0.1 < 8 * sum(layers) / (2 * 64 * (192 + 3 * 160)) <= bits
        assert tensors["lm_head.weight_groups"].shape == (203, 1, 66)
        errors.append(error_of(result, model))
    assert errors == sorted(errors, reverse=True)
    size = sum(map(len, files_of(converted(model, size=100_000, **kept)).values()))
    assert 85_000 < size <= 100_000


def test_a_measurement_of_another_version_is_refused(model, converted, tmp_path, monkeypatch):
    recipe = {"measurement": tmp_path / "measured", "windows": 1}
    converted(model, "first", **recipe)
    monkeypatch.setattr(measuring, "_VERSION", 2)
    with pytest.raises(TreadleError, match="another version of treadle"):
        converted(model, **recipe)


def test_bits_go_to_the_layers_that_matter(tmp_path, converted):
    source = tiny.llama()
    source.model.layers[0].mlp.down_proj.weight /= 100
    source.save_pretrained(tmp_path / "source")
    result = converted(with_tokenizer(tmp_path / "source")) / "model.safetensors"
    faint, usual = (read_matrix(result, f"model.layers.{n}.mlp.up_proj") for n in (0, 1))
    assert faint.parts[0].coding.bits == 2 < usual.parts[0].coding.bits


def test_calibration_beats_plain_rounding(tmp_path, converted):
    source = tiny.llama()
    table = source.model.embed_tokens.weight
    table.copy_(table[:, :8] @ table[:8] * 3)  # real inputs are correlated too
    source.save_pretrained(folder := tmp_path / "source")
    exact = logits_of(with_tokenizer(folder))
    ours = logits_of(converted(folder, bits=4.3, head_bits=6, windows=30))
    plain = logits_of(folder, quant="q4")
    assert tiny.errors(ours, exact).mean() < 0.7 * tiny.errors(plain, exact).mean()


@pytest.mark.parametrize(
    ("owner", "step", "calls"),
    [(LoadedBlock, "__init__", 3), (targets.GroupedTarget, "encode", 5), (output, "save", 1)],
)
def test_an_interrupted_run_resumes(model, converted, tmp_path, monkeypatch, owner, step, calls):
    monkeypatch.setattr(measuring, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(output, "_SHARD_BYTES", 20_000)
    original, count, limit = getattr(owner, step), 0, None

    def counted(*arguments):
        nonlocal count
        if count == limit:
            raise KeyboardInterrupt
        count += 1
        return original(*arguments)

    monkeypatch.setattr(owner, step, counted)
    before, expected = files_of(model), files_of(converted(model, "whole"))
    needed, count, limit = count, 0, calls
    with pytest.raises(KeyboardInterrupt):
        converted(model)
    assert not (tmp_path / "out").exists()
    assert not list(tmp_path.glob("out.unfinished/**/config.json"))
    with pytest.raises(TreadleError, match="another calibration"):
        converted(model, windows=3)
    with pytest.raises(TreadleError, match="another RoPE"):
        converted(model, options=replace(OPTIONS, rope_scale=2))
    limit = None
    assert files_of(converted(model)) == expected
    assert count == needed + calls * (step == "save")
    assert not (tmp_path / "out.unfinished").exists()
    assert files_of(model) == before
    assert error_of(tmp_path / "out", model) < 0.5


def test_work_is_not_resumed_for_a_model_that_differs_late(model, converted, tmp_path):
    converted(model, "first", measurement=tmp_path / "measured")
    (model / "model.safetensors").write_bytes(late_change(model / "model.safetensors"))
    with pytest.raises(TreadleError, match="another model"):
        converted(model, measurement=tmp_path / "measured")


def test_a_long_conversion_never_mixes_two_models(model, converted, monkeypatch):
    expected, encode = files_of(converted(model, "whole")), targets.GroupedTarget.encode
    path = model / "model.safetensors"
    first, second = path.read_bytes(), late_change(path)

    def before_rounding(change):
        monkeypatch.setattr(
            targets.GroupedTarget, "encode", lambda *given: (change(), encode(*given))[1]
        )

    before_rounding(lambda: path.write_bytes(second))
    with pytest.raises(TreadleError, match="changed while"):
        converted(model)
    path.write_bytes(first)
    before_rounding(lambda: (path.unlink(), path.write_bytes(second)))
    assert files_of(converted(model)) == expected


def test_threads_bound_blas(model, converted, monkeypatch):
    seen, take = [], measuring.Measurement.take

    def noted(*arguments):
        seen.extend(each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas")
        return take(*arguments)

    monkeypatch.setattr(measuring.Measurement, "take", noted)
    with threadpool_limits(2):
        converted(model, options=replace(OPTIONS, threads=1))
    assert min(seen) == 1


def test_an_output_keeps_its_link_and_its_permissions(model, converted, tmp_path):
    (tmp_path / "private").mkdir(0o700)
    (tmp_path / "out").symlink_to("private")
    assert converted(model).is_symlink() and (tmp_path / "private/config.json").exists()
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o700


def test_a_text_from_windows_gives_the_same_model(model, converted, text, tmp_path):
    (other := tmp_path / "crlf.txt").write_text(text.read_text(), "utf-8-sig", newline="\r\n")
    assert files_of(converted(model, "a", calibration=other)) == files_of(converted(model, "b"))


def test_the_command_reports_progress_and_facts(model, text, tmp_path, capsys):
    flags = ["-o", str(tmp_path / "out"), "--size", "0.1MB", "-l", "32", "--calibration", str(text)]
    assert main(["convert", "-m", str(model), *flags, "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["size"] == sum(map(len, files_of(tmp_path / "out").values())) <= 100_000
    assert " left\n" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "either --bits or --size"),
        ("--bits 4 --size 1GB", "either --bits or --size"),
        ("--bits nan", "from 2 to 8"),
        ("--bits 4 --head-bits 9", "from 2 to 8"),
        ("--bits 4 --format gguf", "one of grouped"),
        ("--size 10kB", "raise --size"),
        ("--bits 4 --quant q4", "leave out --quant"),
        ("--bits 4 --calibration missing.txt", "cannot read"),
        ("--bits 4 --calibration short.txt", "has 2 tokens"),
        ("--bits 4 -o short.txt", "exists already"),
        ("--bits 4 -o MODEL/inside", "the model itself"),
        ("--bits 4 --measurement out/inside", "kept in the output"),
        ("--bits 4 --measurement out.unfinished", "kept in the output"),
        ("--bits 4 --measurement .", "holds other files"),
    ],
)
def test_refusals_come_before_any_work(model, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("w1 w2")
    before = set(tmp_path.rglob("*"))
    flags = [flag.replace("MODEL", str(model)) for flag in flags.split()]
    assert main(["convert", "-m", str(model), "-o", "out", *flags]) == 1
    assert message in capsys.readouterr().err
    assert set(tmp_path.rglob("*")) == before


def test_an_output_that_cannot_be_replaced_is_refused(model, converted, tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    with pytest.raises(TreadleError, match="name a new folder in it"):
        converted(model)


def test_a_resumed_run_needs_no_memory_to_write_its_text_again(
    model, converted, tmp_path, monkeypatch
):
    recipe = {"calibration": None, "windows": 1, "measurement": tmp_path / "measured"}
    first = converted(model, "first", **recipe)
    monkeypatch.setattr("treadle.util.machine.free_memory", lambda: 1000)
    assert files_of(converted(model, **recipe)) == files_of(first)


def test_too_little_memory_or_disk_is_refused(model, converted, monkeypatch):
    monkeypatch.setattr("treadle.util.machine.free_memory", lambda: 1000)
    with pytest.raises(TreadleError, match="give a text file with --calibration"):
        converted(model, calibration=None)
    usage = shutil.disk_usage(model)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(TreadleError, match="GB of disk"):
        converted(model)


def test_the_files_follow_the_specification(model, converted):
    """Decoded here from docs/quantizing.md alone."""
    file = converted(model, bits=4.5) / "model.safetensors"
    tensors, widths = load_file(file), set()
    tables = {
        2: [-17, -5, 5, 17],
        3: [-25, -15, -9, -3, 3, 9, 15, 25],
        4: [-30, -23, -18, -14, -10, -7, -4, -1, 2, 5, 8, 11, 15, 19, 24, 31],
    }
    for name in (name.removesuffix("_groups") for name in tensors if name.endswith("_groups")):
        records, scales = tensors[f"{name}_groups"], tensors[f"{name}_input_scales"]
        group = len(scales) // records.shape[1]
        widths.add(bits := (records.shape[2] - 2) * 8 // group)
        stream = np.unpackbits(records[..., :-2], -1, bitorder="little")
        codes = stream.reshape(*records.shape[:2], group, bits) @ 2 ** np.arange(bits)
        levels = np.array(tables[bits])[codes] if bits in tables else codes - 2 ** (bits - 1)
        rotation = np.ones((1, 1))
        while len(rotation) < group:
            rotation = np.kron([[1, 1], [1, -1]], rotation) / 2**0.5
        weights = (levels * records[..., -2:].copy().view("<f2")) @ rotation
        expected = weights.reshape(len(records), -1) * scales
        np.testing.assert_allclose(read_matrix(file, name).dequantize(), expected, atol=1e-5)
    assert widths >= {3, 4, 5}


def test_a_damaged_layer_is_refused(model, converted):
    result = converted(model)
    tensors = load_file(result / "model.safetensors")
    tensors["lm_head.weight_groups"] = tensors["lm_head.weight_groups"][..., 1:].copy()
    save_file(tensors, result / "model.safetensors")
    with pytest.raises(TreadleError, match="does not fit its layer"):
        logits_of(result)


@pytest.mark.parametrize("bits", [3, 5])
def test_the_scale_search_finds_the_best_of_its_trials(bits):
    rng, coding = np.random.default_rng(0), rotated_coding(bits, 32)
    inputs, wanted = rng.standard_normal((50, 32), "f4"), rng.standard_normal((32, 70), "f4")
    factor = np.linalg.cholesky(inputs.T @ inputs)
    table = np.array(levels_of(coding) or range(-coding.zero, coding.zero), "f4")

    def loss(rounded):
        return np.square(factor.T @ (wanted - rounded)).sum(0)

    def under(scales):
        def nearest(row, _):
            return table[np.abs(row[..., None] - table).argmin(-1)]

        return ldlq(wanted / scales, ldl_lower(factor), 1, nearest) * scales

    with closing(ScaleSearch(coding, 70, 2)) as search:
        levels, scales = search(wanted, factor)
    least = np.min([loss(under(scales)) for scales in trials_for(wanted, coding)], 0)
    np.testing.assert_allclose(loss(levels * scales), least, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        ("qwen3_5_text", {"size": 300_000}),
        pytest.param("deepseek_v3", {"bits": 8}, marks=pytest.mark.exhaustive),
        pytest.param("qwen3", {"bits": 8}, marks=pytest.mark.exhaustive),
    ],
)
def test_a_draft_head_is_kept(tmp_path, converted, family, recipe):
    model, folder, options = families.model_of(family, **STEADY), tmp_path / "m", OPTIONS
    if family == "qwen3":
        model.save_pretrained(folder)
        options = replace(OPTIONS, draft=heads.save_eagle(model, tmp_path / "head"))
    else:
        heads.saved_with_mtp(model, folder)
    result = converted(with_tokenizer(folder), options=options, **recipe)
    assert sum(path.stat().st_size for path in result.iterdir()) <= recipe.get("size", 1e9)

    before, after = LoadPlan(folder, options), LoadPlan(result, OPTIONS)
    assert after.head_status == before.head_status
    assert after.checkpoint.quantization["treadle_format"] == 2  # a reader of 1 asks for an upgrade
    assert np.array_equal(after.head.token_ids, before.head.token_ids)
    stored = load_file(result / "model.safetensors")
    assert any(name.startswith("draft_head.") and name.endswith("_groups") for name in stored)
    ours, theirs = (
        tiny.run_graph(p.head.network.logits, TOKENS, "reference") for p in (after, before)
    )
    assert np.median(tiny.errors(ours, theirs)) < 0.25


@pytest.mark.parametrize("name", families.breadth(["gemma3"], ["gemma4_unified", "a GGUF"]))
def test_a_vision_tower_is_kept(tmp_path, converted, name):
    source, options, size = tmp_path / "m", OPTIONS, 900_000
    if name == "a GGUF":
        source = vision.PROJECTOR_SPECIMENS / "qwen2_5_vl"
        options = replace(
            OPTIONS, tokenizer=vision.tiny_vision_folder("qwen2_5_vl", tmp_path / "t")
        )
    else:
        vision.tiny_vision_folder(name, source)
    result = converted(source, options=options, size=size, windows=2)
    assert sum(path.stat().st_size for path in result.iterdir()) <= size

    before, after = seeing.plan_of(source), seeing.plan_of(result)
    assert after.checkpoint.quantization["treadle_format"] == 2
    stored = load_file(result / "model.safetensors")
    assert any(name.startswith("vision_tower.") and name.endswith("_groups") for name in stored)
    ours, theirs = (seeing.rows_of(plan.vision, vision.photo(50, 30)) for plan in (after, before))
    assert np.median(tiny.errors(ours, theirs)) < 0.1
    assert repr(after.tower.vision.inputs) == repr(before.tower.vision.inputs)


@pytest.mark.exhaustive
def test_without_its_tower_a_model_is_written_for_older_releases(tmp_path, converted):
    source = vision.tiny_vision_folder("idefics3", tmp_path / "m")
    result = seeing.plan_of(converted(source, options=replace(OPTIONS, image_tokens=0), windows=2))
    assert result.vision is None and result.checkpoint.quantization["treadle_format"] == 1
