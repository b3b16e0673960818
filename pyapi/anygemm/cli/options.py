"""The options that several commands share: --json, --device and --backend."""

import argparse
import json

from anygemm import Device
from anygemm.arrays.placement import device_named


def show(options: argparse.Namespace, facts: object, text: object) -> None:
    print(json.dumps(facts, indent=2) if options.json else text)


def chosen_device(options: argparse.Namespace) -> Device:
    return device_named(options.device, options.backend)
