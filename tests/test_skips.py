"""The rule that a skip fails under CI."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import skips

TESTS = f"""
import pytest
def test_calling(): pytest.skip("why not")
@pytest.mark.skipif(True, reason="why not")
def test_marked(): pass
@pytest.mark.parametrize("x", [])
def test_with_no_cases(x): pass
def test_excused(): pytest.skip({skips.NO_LLAMA_CPP!r})
"""


@pytest.mark.parametrize(
    ("ci", "summary"), [("", "5 skipped"), ("true", "1 failed, 1 skipped, 3 errors")]
)
def test_only_an_excused_skip_passes_under_ci(tmp_path, ci, summary):
    (tmp_path / "test_a.py").write_text(TESTS)
    (tmp_path / "test_b.py").write_text("import pytest; pytest.importorskip('no_such_module')")
    environment = os.environ | {"CI": ci, "PYTHONPATH": str(Path(skips.__file__).parent)}
    command = [sys.executable, "-m", "pytest", "-p", "skips", "--disable-plugin-autoload"]
    command += ["--continue-on-collection-errors"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert f"= {summary} in " in result.stdout
    assert result.returncode == (1 if ci else 0)


def test_the_rule_holds_for_this_suite(pytestconfig):
    assert pytestconfig.pluginmanager.is_registered(skips)
