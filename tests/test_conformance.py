import pytest

import anygemm as ag
from anygemm import conformance

SUBJECTS = [subject for device in ag.devices() for subject in conformance.subjects(device)]


@pytest.mark.parametrize("stage", conformance.STAGES)
@pytest.mark.parametrize("subject", SUBJECTS, ids=str)
def test_stage(subject, stage):
    conformance.STAGES[stage](subject)


def test_there_is_something_to_test():
    assert SUBJECTS, "no device was found; `anygemm devices` says why"
