"""Choose the device and the kernel, and see why the builder chose as it did."""

import numpy as np

import anygemm as ag

a, b = np.ones((512, 256), np.float32), np.ones((256, 384), np.float32)

# Host arrays can be sent to any device. Weights that are used again should be moved once.
for device in ag.devices():
    weights = ag.to_device(b, device)
    result = ag.gemm(a, weights)
    print(device, "->", result)
    assert (result.numpy() == 256).all()

# A config fixes some choices and leaves the rest to the builder.
plan = ag.plan(ag.gemm, a, b, config=ag.Config(mainloop="universal", split_k=2))
print(plan.explain())
assert (plan(a, b) == 256).all()

# One that cannot be used is refused, with the reason.
try:
    ag.gemm(a, b, config=ag.Config(mainloop="universal", stages=5))
except ag.ConfigError as error:
    print(error)

# The builder also works for devices that are not here.
for target in ("avx512", "sm80", "sm90"):
    print(target, ag.CollectiveBuilder(target).candidates(plan.problem)[0])
