"""A pytest plugin: under CI, a skipped test or file fails, unless its reason is excused here."""

import os

import pytest

NO_LLAMA_CPP = "set LLAMA_CPP to the folder of llama.cpp's source"
# Only hardware that CI may lack, and others' files that cannot be kept here.
EXCUSED = {
    "NCCL needs a GPU for each rank",
    "only AVX-512 uses Winograd",
    NO_LLAMA_CPP,
}


def _judged(report):
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[-1].removeprefix("Skipped: ")
        if reason not in EXCUSED:
            report.outcome = "failed"
            report.longrepr = (
                f"skipped under CI, which tests/support/skips.py does not excuse: {reason}"
            )
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _judged((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _judged((yield))
