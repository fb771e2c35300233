"""Reading files, and noticing that they have changed."""

import io
import os
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from treadle import TreadleError
from treadle.util import files
from treadle.util.files import copy_permissions
from treadle.util.stamps import Sources


@pytest.mark.parametrize(
    "read", [files.read_bytes, files.read_json, files.read_optional_json, files.read_text]
)
def test_each_way_to_read_a_file_records_it(tmp_path, read):
    """Chat templates are read as text."""
    (path := tmp_path / "file").write_text("{}")
    sources = Sources()
    with sources.recording():
        read(path)
    sources.check()
    path.write_text("{ }")
    with pytest.raises(TreadleError, match="file changed while"):
        sources.check()


def test_an_error_with_no_number_still_gives_its_cause(tmp_path):
    (path := tmp_path / "file").touch()
    with pytest.raises(TreadleError, match="file: not seekable"), files.open_file(path):
        raise io.UnsupportedOperation("not seekable")


@pytest.mark.parametrize("name", ["absent", "a\0b", "\ud800"], ids=ascii)
def test_a_file_is_missing_even_if_none_can_have_its_name(tmp_path, name):
    """An index of shards may name anything."""
    with Sources().recording(), pytest.raises(TreadleError, match="is missing"):
        files.read_bytes(tmp_path / name)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no groups")
def test_a_group_that_cannot_be_kept_passes_no_permission_on(tmp_path, monkeypatch):
    (path := tmp_path / "file").touch()
    old = SimpleNamespace(st_uid=os.getuid(), st_gid=path.stat().st_gid + 1, st_mode=0o660)
    monkeypatch.setattr(os, "chown", Mock(side_effect=PermissionError))
    copy_permissions(old, path)
    assert path.stat().st_mode & 0o777 == 0o600
