"""PyTorch checkpoints and rwkv.cpp's files, whole and broken."""

import os
import zipfile
from collections import OrderedDict
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import rwkvs
from support.breadth import by_default

from treadle import LLM, TreadleError, read_matrix
from treadle.formats import open_checkpoint
from treadle.formats.file_selection import choose_files
from treadle.formats.identity import Identity

SMALL = rwkvs.checkpoint("4", width=4, layers=1, vocabulary=5)


@pytest.mark.parametrize("protocol", [2, 4])
def test_tensors_are_read_as_torch_saved_them(tmp_path, protocol):
    base = torch.randn(6, 10)
    tensors = OrderedDict(
        half=base.half(),
        bfloat=base.bfloat16(),
        parameter=torch.nn.Parameter(base),
        later_rows=base[2:5],
        transposed=base.T,
        stepped=base[1::2, 3::3],
    )
    tensors._metadata = {"": {"version": 1}}
    torch.save(tensors, tmp_path / "t.pth", pickle_protocol=protocol)
    for name, tensor in tensors.items():
        ours = read_matrix(tmp_path / "t.pth", name).dequantize()
        np.testing.assert_array_equal(ours, tensor.detach().float().numpy())


def test_pickled_code_is_not_run(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(TreadleError, match="runs no pickled code"):
        LLM(rwkvs.write_pth(tmp_path / "m.pth", SMALL | {"extra": Call()}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"type_id": 5}, "Q4_2, a type that is retired"),
        ({"type_id": 99}, "unknown type 99"),
        ({"type_id": 2, "file_version": 100}, "retired layout"),
        ({"file_version": 102}, "version 102"),
    ],
)
def test_a_retired_or_unknown_file_is_refused(tmp_path, changes, message):
    with pytest.raises(TreadleError, match=message):
        LLM(rwkvs.write_bin(tmp_path / "m.bin", SMALL, **changes))


def test_every_container_tells_models_apart(tmp_path):
    prints, first = set(), rwkvs.checkpoint("6", layers=1)
    for n, tensors in enumerate([first, first | {"ln_out.bias": first["ln_out.bias"] + 1}]):
        paths = [
            rwkvs.write_bin(tmp_path / f"{n}.bin", tensors),
            rwkvs.write_pth(tmp_path / f"{n}.pth", tensors),
            rwkvs.write_gguf(tmp_path / f"{n}.gguf", "6", tensors),
            rwkvs.write_folder(tmp_path / str(n), "6", tensors),
        ]
        for kind, path in enumerate(paths):
            identity = Identity(open_checkpoint(path).stored)
            prints |= {(kind, identity.sample()), (kind, identity.digest(threads=1))}
    assert len(prints) == 16


@pytest.mark.parametrize("write", [rwkvs.write_bin, rwkvs.write_pth])
@pytest.mark.parametrize("cuts", by_default([100, 2000], 100))
def test_a_file_cut_anywhere_is_refused(tmp_path, write, cuts):
    content = write(path := tmp_path / "m", SMALL).read_bytes()
    for length in range(0, len(content), 1 + len(content) // cuts):
        path.write_bytes(content[:length])
        with pytest.raises(TreadleError, match=r"download|is not a GGUF"):
            LLM(path, device="reference")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("is_pickle", [False, True])
@given(changes=st.lists(st.tuples(st.integers(0, 2**16), st.integers(0, 255)), max_size=3))
def test_a_changed_header_loads_or_is_refused(tmp_path_factory, is_pickle, changes):
    def changed(content):
        content = bytearray(content)
        for place, value in changes:
            content[place % len(content)] = value
        return bytes(content)

    path = tmp_path_factory.mktemp("changed") / "m"
    if is_pickle:
        source = zipfile.ZipFile(rwkvs.write_pth(path.with_name("whole.pth"), SMALL))
        with source, zipfile.ZipFile(path, "w") as target:
            for name in source.namelist():
                content = source.read(name)
                target.writestr(name, changed(content) if name.endswith(".pkl") else content)
    else:
        path.write_bytes(changed(rwkvs.write_bin(path, SMALL).read_bytes()))
    with suppress(TreadleError):
        assert len(LLM(path, device="reference").generate([1], max_tokens=2).tokens) == 2
        return
    assert changes


def test_a_tag_picks_one_model_from_a_repository():
    split = [f"big/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    names = ["m-Q4_K.gguf", "m-Q4_K_M.gguf", "m.IQ4_K.gguf", "mmproj-Q8_0.gguf", "x.pth", *split]
    assert choose_files("r", names, "q4_k") == ["m-Q4_K.gguf"]
    assert choose_files("r", names, "Q8_0") == split
    assert choose_files("r", names, "x.pth") == ["x.pth"]
    assert choose_files("r", ["README.md", "x.pth"]) == ["x.pth"]
    assert choose_files("r", ["config.json", "pytorch_model.bin", "x.pth"]) == []
    for tag, message in (("", "several models"), ("Q2_K", "no model named like Q2_K")):
        with pytest.raises(TreadleError, match=rf"{message} .*m-Q4_K_M\.gguf"):
            choose_files("r", names, tag)
