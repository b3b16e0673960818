"""The kernels that GPUs run, on the CPU: the checks of conformance that a quick run leaves out."""

import pytest

from anygemm import conformance
from anygemm.arrays.placement import default_device

CHECKS = [
    pytest.param(check, id=f"{subject}-{stage}-{name}")
    for subject in conformance.subjects(default_device())
    if not subject.is_first
    for stage in conformance.STAGES
    for name, check, is_quick in conformance.checks(subject, stage)
    if not is_quick
]


@pytest.mark.parametrize("check", CHECKS)
def test_check(check):
    try:
        check()
    except conformance.Skipped as reason:
        pytest.skip(str(reason))
