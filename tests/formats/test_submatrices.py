"""Submatrices, which ranks read: they have the whole's numbers, and leave its other bytes alone."""

from functools import partial

import gguf
import numpy as np
import packed
import pytest

from treadle.formats.checkpoint import stored_tensor
from treadle.formats.quant.gguf_types import TYPES, recoded_type
from treadle.formats.quant.treadle_format import GROUPS, INPUT_SCALES
from treadle.load.quantization import quantized
from treadle.util.pinned_file import PinnedFile
from treadle.weights import Wrapped, stack
from treadle.weights.stored import column_grain, picked_rows, submatrix
from treadle.weights.trellis import TILE, TrellisCoding


def floats(rng, outputs, inputs):
    return {".weight": rng.standard_normal((outputs, inputs), np.float32)}


def grouped(rng, outputs, inputs):
    records = rng.integers(64, size=(outputs, inputs // 128, 66), dtype=np.uint8)
    return {f".weight{GROUPS}": records, f".weight{INPUT_SCALES}": np.ones(inputs, np.float16)}


def layer(make, **options):
    return partial(packed.matrix, make=make, **options)


def gguf_tensor(type_id):
    def make(folder, outputs, inputs):
        kind, path = TYPES.get(type_id) or recoded_type(type_id), folder / "tensor"
        size = outputs * inputs // kind.block_weights * kind.block_bytes
        np.random.default_rng(0).integers(64, size=size, dtype=np.uint8).tofile(path)
        with path.open("rb") as file:
            return stored_tensor(PinnedFile(path, file), "tensor", kind, (outputs, inputs), 0)

    return make


LAYERS = {
    "floats": layer(floats),
    "--quant": lambda *folder, **shape: quantized(layer(floats)(*folder, **shape), 4),
    "grouped": layer(grouped),
    "exl3": layer(packed.exl3),
    "exl2": layer(packed.exl2),
    "gptq": layer(packed.gptq, is_ordered=False),
    "awq": layer(packed.awq),
    "fp8": layer(packed.fp8),
    "mxfp4": layer(packed.mxfp4),
    "Q4_K": gguf_tensor(gguf.GGMLQuantizationType.Q4_K),
}
ODD_LAYERS = {
    "exl2 in odd groups": layer(packed.exl2, mix=[(0.1, 8, 16), (0.5, 3, 96), (1, 2, 48)]),
    "gptq in act-order": layer(packed.gptq),
    "gptq in 3 bits and odd groups": layer(packed.gptq, bits=3, size=160, is_ordered=False),
    "fp8 with one scale": layer(packed.fp8, scales="one"),
    "TQ2_0": gguf_tensor(gguf.GGMLQuantizationType.TQ2_0),  # a block holds two of its coding's
    "IQ2_XS": gguf_tensor(gguf.GGMLQuantizationType.IQ2_XS),
}


def parts_of(matrix):
    return matrix.parts if isinstance(matrix, Wrapped) else [matrix]


def some_range(rng, length, grain):
    start, stop = sorted(rng.choice(length // grain + 1, 2, replace=False) * grain)
    return range(start, stop)


@pytest.mark.parametrize("name", LAYERS | ODD_LAYERS)
def test_a_submatrix_has_the_numbers_of_the_whole(name, tmp_path):
    rng = np.random.default_rng(0)
    stored, first = (LAYERS | ODD_LAYERS)[name](tmp_path, outputs=128, inputs=768), 0
    # Padding may have any codes.
    is_input = stored.sources < 768 if isinstance(stored, Wrapped) else np.ones(768, bool)
    for part in parts_of(stored):
        matrix, is_trellis = stack([part, part]), isinstance(part.coding, TrellisCoding)
        whole = matrix.dequantize()
        assert np.isfinite(whole).all()
        for _ in range(12):
            rows = some_range(rng, matrix.shape[0], TILE if is_trellis else 1)
            columns = some_range(rng, matrix.shape[1], column_grain(matrix.coding))
            used = is_input[first:][columns]
            ours = submatrix(matrix, rows, columns).dequantize()
            np.testing.assert_array_equal(ours[:, used], whole[rows][:, columns][:, used])
        first += part.shape[1]
        if not is_trellis:
            rows = np.flatnonzero(rng.random(len(whole)) < 0.3)
            ours = picked_rows(matrix, rows).read(5, 40).dequantize()
            np.testing.assert_array_equal(ours, whole[rows[5:40]])


@pytest.mark.parametrize("by_inputs", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_a_quarter_of_a_matrix_reads_a_quarter_of_its_bytes(name, by_inputs, tmp_path, bytes_read):
    outputs, inputs = (128, 2048) if by_inputs else (2048, 512)
    parts = parts_of(LAYERS[name](tmp_path, outputs=outputs, inputs=inputs))

    def read(cut):
        bytes_read.clear()
        for part in parts:
            ranges = list(map(range, part.shape))
            ranges[by_inputs] = cut(part.shape[by_inputs])
            submatrix(part, *ranges).dequantize()
        return sum(bytes_read)

    # Rows of scales are too short to be worth reading in pieces.
    assert 0.25 <= read(lambda length: range(length // 4, length // 2)) / read(range) < 0.3


@pytest.fixture
def bytes_read(monkeypatch):
    counts, read_into = [], PinnedFile._read_into

    def counted(*arguments):
        counts.append(read_into(*arguments))
        return counts[-1]

    monkeypatch.setattr(PinnedFile, "_read_into", counted)
    return counts


def test_a_submatrix_is_read_directly_if_its_matrix_is(tmp_path):
    matrix = LAYERS["awq"](tmp_path, outputs=2048, inputs=64)
    expected = matrix.dequantize()[1024:]
    for span in matrix.spans:
        span.is_direct = True
    half = submatrix(matrix, range(1024, 2048), range(64))
    assert all(span.is_direct for span in half.spans)
    np.testing.assert_array_equal(half.dequantize(), expected)
