"""Ways in which a model's files change under a program that uses them."""

import os

import numpy as np
from safetensors.numpy import load, save


def late_change(path):
    """The bytes of a safetensors file whose tensors differ only past their first 4,096 bytes."""
    tensors = {name: tensor.copy() for name, tensor in load(path.read_bytes()).items()}
    for tensor in tensors.values():
        tensor.reshape(-1)[4096 // tensor.itemsize :] *= np.array(-1, tensor.dtype)
    return save(tensors, {"format": "pt"})


def replace(path, content):
    (draft := path.with_name("draft")).write_bytes(content)
    draft.replace(path)


def delete(path, _):
    path.unlink()


def move(path, _):
    path.rename(path.with_name("moved"))


def rewrite(path, content):
    with path.open("r+b") as file:
        file.write(content)


def rewrite_keeping_times(path, content):
    """As `rsync --inplace --times` does, between builds whose dates are fixed."""
    old = path.stat()
    rewrite(path, content)
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))


def truncate(path, _):
    os.truncate(path, path.stat().st_size // 2)


# After the first, an open file still has its old bytes.
OF_THE_NAME = [replace, delete, move]
IN_PLACE = [rewrite, rewrite_keeping_times, truncate]
