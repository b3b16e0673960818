import pytest

import anygemm as ag
from anygemm import conformance
from anygemm.arrays.placement import default_device

# Another back end's CPU device gets the quick run of tests/host.
DEVICES = [device for device in ag.devices() if device.kind != "cpu" or device.plugin is default_device().plugin]
SUBJECTS = [subject for device in DEVICES for subject in conformance.subjects(device)]
CHECKS = {f"{stage}-{check.__name__}": check for stage, checks in conformance.STAGES.items() for check in checks}


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("subject", SUBJECTS, ids=str)
def test_stage(subject, check):
    CHECKS[check](subject)


def test_there_is_something_to_test():
    assert SUBJECTS, "no device was found; `anygemm devices` says why"
