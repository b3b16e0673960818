"""The host back end, where it is not the default and so gets no full run of conformance."""

import pytest

import anygemm as ag
from anygemm import conformance

pytestmark = pytest.mark.timeout(1800)


@pytest.mark.parametrize("stage", conformance.STAGES)
def test_quick_conformance(stage):
    (outcome,) = conformance.run(conformance.subjects(ag.devices("host")[0])[:1], [stage], True)
    assert outcome.failure is None


def test_every_quantized_format():
    (outcome,) = conformance.run(conformance.subjects(ag.devices("host")[0])[:1], ["quantized"])
    assert outcome.failure is None and not outcome.skipped
