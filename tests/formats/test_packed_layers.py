"""Single layers of each safetensors format, against the results of their makers' own code."""

import hashlib
from importlib.util import find_spec

import ml_dtypes
import numpy as np
import packed
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support import tiny
from support.breadth import by_default
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from treadle import read_matrix
from treadle.graph import ops
from treadle.weights.trellis import codebook

# What rounding the activations costs: to int8 on the CPU, and to float16 on a GPU.
ROUNDING = {"reference": 2e-3, "cpu": 0.012} | ({"cuda": 2e-3} if find_spec("triton") else {})


def distance(actual, expected):
    return tiny.error(actual.ravel(), expected.astype(np.float32).ravel())


def vectors(shared, pattern, count):
    paths = sorted((shared / "vectors").glob(f"{pattern}.safetensors"))
    assert len(paths) == count
    return [(path, load_file(path), read_matrix(path, "layer")) for path in paths]


def matmul(matrix, x, device, bias=None):
    """The first row alone and the others together."""
    graph = ops.Linear(ops.Embed(tiny.stored(x.astype(np.float32))), matrix, bias)
    return tiny.run_graph(graph, list(range(len(x))), device, cuts=[1])


def test_exl3_layers_decode(shared):
    for path, expected, matrix in vectors(shared, "exl3/*_k*x*", 22):
        inner = matrix.parts[0].read(0, matrix.shape[0])
        np.testing.assert_array_equal(inner.states()[:2, 0], expected["expected.states"].view("u2"))
        digest = hashlib.sha256(inner.dequantize().T.astype("<f2").tobytes()).hexdigest()
        assert digest == safe_open(path, "numpy").metadata()["inner_sha256"]
        assert distance(matrix.dequantize().T, expected["expected.weight"]) < 1e-3, path


def test_exl3_codebooks(shared):
    for name, values in load_file(shared / "vectors/exl3/codebooks.safetensors").items():
        np.testing.assert_array_equal(codebook(name), values)


def on_each_device(few, whole):
    """Each layer has CPU kernels of its own to compile, so by default it runs only a few."""
    cases = [("cpu", *each) for each in few]
    cases += [(device, *each) for device in ROUNDING for each in whole]
    kept = cases[: len(few)] + [case for case in cases if case[0] == "reference"]
    return pytest.mark.parametrize(("device", "pattern", "count"), by_default(cases, *kept))


@on_each_device(few=[("exl3/mul1_k1p5*", 1)], whole=[("exl3/*_k*x*", 22)])
def test_exl3_matmuls(shared, device, pattern, count):
    for path, given, matrix in vectors(shared, pattern, count):
        bias = given["layer.bias"].astype(np.float32) if "layer.bias" in given else None
        error = distance(matmul(matrix, given["input.x"], device, bias), given["expected.y"])
        assert error < ROUNDING[device], path


@pytest.mark.parametrize("device", ROUNDING)
@pytest.mark.parametrize("name", by_default(["k3", "k4", "k8"], "k3"))
def test_exl3_embedding_tables(shared, device, name):
    path = shared / "vectors/exl3/embedding.safetensors"
    expected = load_file(path)[f"{name}.expected"]
    table = read_matrix(path, name).as_shape(*expected.shape)
    assert distance(tiny.run_graph(ops.Embed(table), [0, 1, 2, 3], device), expected) < 1e-3


@pytest.mark.parametrize(("folder", "count"), [("exl2", 13), ("gptq", 11)])
def test_grouped_layers_decode(shared, folder, count):
    for path, expected, matrix in vectors(shared, f"{folder}/*", count):
        # The makers round to float16 on the way: twice in EXL2, and once in GPTQ.
        values, tolerance = matrix.dequantize().T, 2**-10 if folder == "exl2" else 0
        values = values if tolerance else values.astype(np.float16)
        np.testing.assert_allclose(values, expected["expected"], rtol=tolerance, err_msg=path.name)


@on_each_device(few=[("exl2/b4_g32", 1)], whole=[("exl2/*", 13), ("gptq/*", 11)])
def test_grouped_matmuls(shared, device, pattern, count):
    for path, expected, matrix in vectors(shared, pattern, count):
        x = np.random.default_rng(0).standard_normal((3, matrix.shape[1]))
        error = distance(matmul(matrix, x, device), x @ expected["expected"])
        assert error < ROUNDING[device], path


def saved(tmp_path, tensors):
    save_file(tensors, tmp_path / "layer.safetensors")
    return tmp_path / "layer.safetensors"


def test_awq_shuffles_eight_outputs_in_a_word(tmp_path):
    rng = np.random.default_rng(0)
    codes, zeros = rng.integers(16, size=(128, 24)), rng.integers(16, size=(2, 24))
    scales = packed.halves(rng, 0.01, 2, 24)

    def pack(values):
        fields = values.reshape(len(values), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return (fields @ 16 ** np.arange(8)).astype(np.int32)

    tensors = {"l.qweight": pack(codes), "l.qzeros": pack(zeros), "l.scales": scales}
    expected = (codes - zeros.repeat(64, 0)) * scales.repeat(64, 0)
    np.testing.assert_array_equal(
        read_matrix(saved(tmp_path, tensors), "l").dequantize().T, expected
    )


@pytest.mark.parametrize(("layout", "field"), [("gptq", -1), ("gptq_v2", 0)])
def test_a_gptq_zero_point_of_zero_leaves_its_neighbours(tmp_path, layout, field):
    layer = packed.gptq(np.random.default_rng(0), 32, 32, is_ordered=False)
    layer[".qzeros"][:], layer[".qweight"][:] = field, 0x33333333
    config = {"quantization_config": {"quant_method": "gptq", "checkpoint_format": layout}}
    folder = packed.write_checkpoint(tmp_path, config, packed.named("l", layer))
    values = read_matrix(folder / "model.safetensors", "l").dequantize()
    np.testing.assert_array_equal(values, 3 * layer[".scales"].astype("f4").repeat(32, 0).T)


@pytest.mark.parametrize("scales", ["blocks", "rows", "one"])
def test_fp8_decodes_as_torch_does(tmp_path, scales):
    layer = packed.fp8(np.random.default_rng(0), 200, 300, scales)
    layer[".weight"][0, :254] = np.delete(np.arange(255, dtype="u1"), 127).view(
        ml_dtypes.float8_e4m3fn
    )
    values = torch.tensor(layer[".weight"].view("u1")).view(torch.float8_e4m3fn).float().numpy()
    scale = layer[".input_scale"]
    scale = np.kron(scale, np.ones((128, 128), "f4"))[:200, :300] if scales == "blocks" else scale
    matrix = read_matrix(saved(tmp_path, packed.named("l", layer)), "l")
    np.testing.assert_array_equal(matrix.dequantize(), values * scale)


def test_mxfp4_decodes_as_transformers_does(tmp_path):
    layer = packed.mxfp4(np.random.default_rng(0), 12, 64)
    blocks, scales = (
        layer[".weight_packed"].reshape(3, 4, 2, 16),
        layer[".weight_scale"].reshape(3, 4, 2),
    )
    expected = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales)).float().mT
    path = saved(tmp_path, {"a_blocks": blocks, "a_scales": scales, **packed.named("b", layer)})
    for name in "ab":
        np.testing.assert_array_equal(
            read_matrix(path, name).dequantize(), expected.reshape(12, 64)
        )
