"""Takes each of a device's atoms through partial tiles in its first two types. Prints the atoms' names as JSON.

python two_types.py DEVICE
"""

import contextlib
import json
import sys
from collections import Counter

import numpy as np

import anygemm as ag
from anygemm import conformance
from anygemm.conformance import atoms

passed = Counter()
for subject in conformance.subjects(ag.to_device(np.zeros(1), sys.argv[1]).device):
    for trial in atoms.trials(subject):
        if passed[trial.atom.name] < 2:
            with contextlib.suppress(conformance.Skipped):
                atoms.partial_tiles(subject, trial)
                passed[trial.atom.name] += 1
print(json.dumps(sorted(passed)))
