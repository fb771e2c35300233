"""RWKV's logits, judged by rwkv.cpp's vectors, transformers and the authors' package."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from support import rwkvs, tiny
from support.families import breadth
from transformers import RwkvConfig, RwkvForCausalLM

from treadle import LLM
from treadle.graph import ops
from treadle.load.plan import LoadPlan
from treadle.options import LoadOptions

DEVICES = ["reference", "cpu", *["cuda"] * bool(find_spec("triton"))]
PROMPT = list(b"The old lighthouse keeper climbed the stairs and looked at the")
TOKENS = tiny.some_tokens(40)
# How far rwkv.cpp's logits are from exact arithmetic on the same weights, as its vectors state.
ROUNDING = {
    "4v0-660K": {"FP16": 0.001, "Q5_1": 0.011, "Q4_0": 0.012, "Q4_1": 0.009, "Q8_0": 0.012},
    "5v1-730K": {"FP16": 0.004, "Q5_1": 0.15},
    "5v2-730K": {"FP16": 0.003, "Q5_1": 0.10},
    "6v0-3m": {"Q5_1": 0.009},
    "7v0-834K": {"FP16": 0.0004, "Q5_1": 0.002, "Q4_0": 0.0009, "Q4_1": 0.0006, "Q8_0": 0.0008},
}
FILES = [(model, kind) for model in ROUNDING for kind in ROUNDING[model]]
FILES += [(model, "FP32") for model in ROUNDING if model != "6v0-3m"]


@pytest.fixture(autouse=True)
def float32_recurrence(monkeypatch):
    """The bounds here are float32's, and a GPU may choose the chunked delta rule, in tf32."""
    if "cuda" in DEVICES:
        monkeypatch.setattr("treadle.backends.cuda.linear_attention._MOST_BLOCK_KEYS", 0)


def logits_of(path, tokens=TOKENS, device="reference", **options):
    return tiny.run_graph(LoadPlan(path, LoadOptions()).graph, tokens, device, **options)


@pytest.mark.parametrize(
    ("model", "kind", "device"),
    breadth(
        [*((*file, "reference") for file in FILES), ("7v0-834K", "Q5_1", "cpu")],
        [(*file, device) for file in FILES for device in DEVICES],
    ),
)
def test_rwkv_cpp_vectors(shared, model, kind, device):
    folder, name = shared / "vectors/rwkv", f"tiny-rwkv-{model}-{kind}.bin"
    expected = load_file(folder / "expected.safetensors")[name]
    with LLM(folder / name, device=device, chunk_size=64) as llm:
        session = llm.session().feed(PROMPT)
        short = llm.session().feed(list(b'"in')).logits if kind == "FP32" else None
        # The stated figures have one digit. Kernels round too, and independently of rwkv.cpp.
        bound = 1.5 * ROUNDING[model].get(kind, 0) or (5e-6 if model[0] == "7" else 1e-5)
        assert abs(session.logits - expected).max() < bound
        assert session.logits.argmax() == expected.argmax()
    if short is not None:
        difference = short - np.fromfile(folder / f"expected-logits-{model}.bin", "<f4")
        assert abs(difference.sum()) < 0.00105
        assert abs(difference).max() < bound


@pytest.mark.parametrize("device", breadth(["reference"], DEVICES))
def test_the_four_head_vector_and_its_state(shared, device, tmp_path):
    folder = shared / "vectors/rwkv"
    expected = load_file(folder / "random-rwkv7-4head-expected.safetensors")
    with LLM(folder / "random-rwkv7-4head-FP32.bin", device=device, chunk_size=32) as llm:
        llm.session().feed(PROMPT).save(tmp_path / "state")
    ours = load_file(tmp_path / "state")
    np.testing.assert_allclose(ours["logits"], expected["logits"], atol=5e-6, rtol=0)
    # The two engines order a state differently.
    np.testing.assert_allclose(np.sort(ours["state"]), np.sort(expected["state"]), atol=2e-5)


@pytest.fixture(scope="module", params=breadth(["4", "7"], rwkvs.VERSIONS))
def model(request, tmp_path_factory):
    version, tensors = request.param, rwkvs.checkpoint(request.param)
    path = rwkvs.write_pth(tmp_path_factory.mktemp("rwkv") / "model.pth", tensors)
    return version, tensors, path, rwkvs.judged(path, version, TOKENS)


@pytest.mark.parametrize("device", DEVICES)
def test_a_checkpoint_matches_the_authors_package(model, device):
    *_, path, expected = model
    assert tiny.error(logits_of(path, device=device, cuts=[37, 38]), expected) < 2e-5


def test_other_files_give_the_same_logits(model, tmp_path):
    version, tensors, _, expected = model
    paths = [rwkvs.write_folder(tmp_path / "folder", version, tensors)]
    if version in ("6", "7"):
        paths.append(rwkvs.write_gguf(tmp_path / "model.gguf", version, tensors))
    if version == "4":
        paths.append(rwkvs.write_bin(tmp_path / "model.bin", tensors, file_version=100))
    for path in paths:
        assert tiny.error(logits_of(path), expected) < 2e-5, path


@pytest.mark.parametrize("device", breadth(["reference"], DEVICES))
def test_version_4_matches_transformers(tmp_path, device):
    sizes = {"hidden_size": 72, "intermediate_size": 101}
    config = RwkvConfig(vocab_size=203, num_hidden_layers=3, rescale_every=0, **sizes)
    torch.manual_seed(0)
    judge = RwkvForCausalLM(config).eval().requires_grad_(False)
    for tensor in judge.parameters():
        tensor.normal_(0, tensor.shape[1] ** -0.5) if tensor.ndim == 2 else tensor.uniform_(0, 1)
    judge.save_pretrained(tmp_path)
    assert tiny.error(logits_of(tmp_path, device=device), tiny.judged(judge, TOKENS)) < 2e-5


@pytest.mark.parametrize("quant", breadth([None], ["q4"]))
def test_any_steps_give_the_same_bits_on_the_cpu(model, quant):
    prompts = [tiny.some_tokens(length, seed=length) for length in (90, 1, 37)]
    with LLM(model[2], device="cpu", quant=quant, chunk_size=1, threads=1) as llm:
        singly = [llm.session().feed(prompt).logits for prompt in prompts]
        replies = [llm.generate(prompt, max_tokens=20).tokens for prompt in prompts]
    for chunk_size in (7, 64, 512):
        with LLM(model[2], device="cpu", quant=quant, chunk_size=chunk_size, threads=3) as llm:
            np.testing.assert_array_equal([llm.session().feed(p).logits for p in prompts], singly)
            assert [each.tokens for each in llm.generate(prompts, max_tokens=20)] == replies


def test_quantizing_leaves_the_low_rank_matrices(tmp_path):
    path = rwkvs.write_pth(tmp_path / "m.pth", rwkvs.checkpoint("7", layers=1))
    matrices = ops.matrices(LoadPlan(path, LoadOptions(quant="q4")).graph)
    bits = sorted(8 * matrix.nbytes / matrix.size for matrix in matrices)
    assert bits == [4.25] * 5 + [5.125] + [6.25] * 2 + [32] * 6
