"""The kernels that GPUs run, on the CPU, through every check of conformance."""

import pytest

from anygemm import conformance
from anygemm.arrays.placement import default_device

CHECKS = [
    pytest.param(check, id=f"{subject}-{stage}-{name}")
    for subject in conformance.subjects(default_device())
    if not subject.is_first
    for stage in conformance.STAGES
    for name, check, _ in conformance.checks(subject, stage)
]


@pytest.mark.parametrize("check", CHECKS)
def test_check(check):
    try:
        check()
    except conformance.Skipped as reason:
        pytest.skip(str(reason))
