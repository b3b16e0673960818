"""The `conformance` command."""

import argparse
import sys
from dataclasses import asdict, replace
from itertools import chain

from anygemm import ArgumentError, conformance
from anygemm.backends import registry
from anygemm_builder.mainloops.gpu_atoms import SOFTWARE

from .options import chosen_device, show


def _chosen_subjects(options: argparse.Namespace) -> dict[conformance.Subject, str | None]:
    """Returns the subjects that the options leave. With each goes the reason, if it cannot run on its device."""
    devices = [] if options.device else registry.devices(options.backend)
    in_software = options.software or (options.atom or "").startswith(SOFTWARE)
    offered: list[tuple[conformance.Subject, str | None]] = []
    for device in devices or [chosen_device(options)]:
        offered += conformance.offered(device, in_software).items()
    if not offered:
        raise ArgumentError("the software forms of matrix instructions run only on a CPU; pass --device cpu")
    chosen = {}
    for subject, refusal in offered:
        if options.mainloop in (None, subject.mainloop.name) and options.atom in (None, *subject.atoms):
            atom = options.atom if options.atom in subject.mainloop.atom_names else subject.atom
            chosen[replace(subject, atom=atom, atoms=(options.atom,)) if options.atom else subject] = refusal
    if all(chosen.values()):
        present = "".join(f"\n  {subject}: {refusal or ', '.join(subject.atoms)}" for subject, refusal in offered)
        raise ArgumentError(f"--mainloop and --atom leave nothing to test; there are:{present}")
    return chosen


def run_conformance(options: argparse.Namespace) -> int:
    chosen = _chosen_subjects(options)
    refused = [conformance.Outcome(str(x), "all", skipped={"every check": why}) for x, why in chosen.items() if why]
    subjects = [subject for subject, refusal in chosen.items() if not refusal]
    stages = [each for each in conformance.STAGES if not options.stage or each in options.stage]
    passed, tested, skipped = [], [], []
    for outcome in chain(refused, conformance.run(subjects, stages, options.quick)):
        print(outcome, file=sys.stderr if options.json else sys.stdout, flush=True)
        where = {"subject": outcome.subject, "stage": outcome.stage}
        passed += [where] if outcome.passed and not outcome.failure else []
        tested += [where | {"check": name} for name in outcome.passed]
        skipped += [where | {"check": name, "reason": why} for name, why in outcome.skipped.items()]
    failed = asdict(outcome) if outcome.failure else None
    verdict = f"the first stage to fail is {outcome.stage}" if failed else "all stages passed"
    facts = {"ok": not failed, "passed": passed, "failed": failed, "tested": tested, "skipped": skipped}
    show(options, facts, verdict + (f"; {len(skipped)} checks were skipped" if skipped else ""))
    return 1 if failed else 0
