"""The `conformance` command."""

import argparse
import sys
from dataclasses import asdict

from anygemm import ArgumentError, conformance
from anygemm.backends import registry

from .options import chosen_device, show


def run_conformance(options: argparse.Namespace) -> int:
    devices = (
        [chosen_device(options)] if options.device else registry.devices(options.backend) or [chosen_device(options)]
    )
    present = [each for device in devices for each in conformance.subjects(device)]
    subjects = [x for x in present if options.mainloop in (None, x.mainloop) and options.atom in (None, x.atom)]
    if not subjects:
        raise ArgumentError(f"--mainloop and --atom leave nothing to test; there are {', '.join(map(str, present))}")
    stages, outcomes = [each for each in conformance.STAGES if each in (options.stage or [each])], []
    for outcome in conformance.run(subjects, stages, options.quick):
        outcomes.append(outcome)
        print(outcome, file=sys.stderr if options.json else sys.stdout, flush=True)
    failed = asdict(outcomes[-1]) if outcomes[-1].failure else None
    passed = [{"subject": each.subject, "stage": each.stage} for each in outcomes if not each.failure]
    verdict = f"the first stage to fail is {outcomes[-1].stage}" if failed else "all stages passed"
    show(options, {"ok": not failed, "passed": passed, "failed": failed}, verdict)
    return 1 if failed else 0
