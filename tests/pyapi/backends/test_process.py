"""Calls and the process around them: small stacks, Ctrl-C, and exit. Each test is a process of its own."""

import pytest

# Each operation at a size `n`: its operands and keywords, and the value of its result where they are all ones.
CALLS = """
import os, signal, threading, time, numpy as np, anygemm as ag

def call(name, n, fill):
    if name == "arrays":
        square = ag.to_device(fill((n, n), np.float32), DEVICE)
        plan = ag.plan(ag.gemm, square, square)
        return lambda: plan(square, square).numpy(), n
    square, image = fill((n, n), np.float32), fill((1, n // 8, n // 8, 64), np.float32)
    stack = np.broadcast_to(square, (2, n, n))
    operation, operands, keywords, value = {
        "gemm": (ag.gemm, (square, square), {}, n),
        "grouped": (ag.grouped_gemm, (square, stack), {"offsets": [n // 2, n]}, n),
        "nearest": (ag.nearest, (square, square), {"metric": "inner_product"}, n),
        "conv": (ag.conv, (image, fill((64, n // 200, n // 200, 64), np.float32)), {}, (n // 200) ** 2 * 64),
        "convolve2d": (ag.convolve2d, (square, square[: n // 50, : n // 50]), {"mode": "valid"}, (n // 50) ** 2),
    }[name]
    plan = ag.plan(operation, *operands, **keywords, device=DEVICE)
    arrays = {"offsets": keywords["offsets"]} if name == "grouped" else {}
    return lambda: plan(*operands, **arrays), value

def is_right(name):
    run, value = call(name, 1500, np.ones)
    result = run()
    return bool(((result.distances if name == "nearest" else result) == value).all())
"""
OPERATIONS = ["gemm", "grouped", "nearest", "conv", "convolve2d"]


def operations_for(device):
    """The back ends share their kernels' sources, so the spare one needs only one of them."""
    return OPERATIONS if device.backend == "sycl" else OPERATIONS[:1]


def test_a_thread_with_a_small_stack(each_cpu, python):
    names = operations_for(each_cpu)
    script = f"""
DEVICE = "{each_cpu}"
threading.stack_size(256 << 10)
thread = threading.Thread(target=lambda: print([name for name in {names} if is_right(name)]))
thread.start()
thread.join()
"""
    assert python(CALLS + script) == f"{names}\n"


def test_ctrl_c_ends_a_long_call(each_cpu, python):
    """Each call is worth over 20 seconds of CPU time. That time, unlike the clock's, does not depend on the load."""
    names = [*operations_for(each_cpu), "arrays"]
    script = f"""
DEVICE = "{each_cpu}"
signal.signal(signal.SIGINT, signal.default_int_handler)
ag.set_num_threads(2)
for name in {names}:
    run, _ = call(name, 9000, np.zeros)
    start = time.process_time()
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        run()
    except KeyboardInterrupt:
        spent = time.process_time() - start
        assert spent < 2 * 1.3, (name, spent)
        print(name, is_right(name))
"""
    assert python(CALLS + script) == "".join(f"{name} True\n" for name in names)


def test_a_handler_that_raises_nothing_leaves_the_call_alone(each_cpu, python):
    script = f"""
DEVICE = "{each_cpu}"
run, value = call("gemm", 3000, np.ones)
seen = []
signal.signal(signal.SIGALRM, lambda *_: seen.append(is_right("gemm")))
signal.setitimer(signal.ITIMER_REAL, 0.01)
print((run() == value).all())
while not seen:
    time.sleep(0.01)
print(seen)
"""
    assert python(CALLS + script) == "True\n[True]\n"


DAEMONS = """
import threading, time, numpy as np, anygemm as ag
a = np.zeros(({size}, {size}), np.float32)
a = ag.to_device(a, "{device}") if {on_device} else a
ag.plan(ag.gemm, a, a, device="{device}")
def multiply():
    while True:
        ag.gemm(a, a, device="{device}")
for _ in range(2):
    threading.Thread(target=multiply, daemon=True).start()
time.sleep(0.2)
print("done")
"""


@pytest.mark.parametrize(("size", "on_device"), [(96, False), (96, True), (9000, False)])
def test_exit_while_daemon_threads_multiply(device, python, size, on_device):
    assert python(DAEMONS.format(device=device, size=size, on_device=on_device)) == "done\n"


def test_exit_while_daemon_threads_multiply_on_the_host_back_end(python):
    assert python(DAEMONS.format(device="host", size=9000, on_device=False)) == "done\n"


def test_an_exit_handler_may_still_multiply_and_join_a_daemon(cpu, python):
    script = """
import atexit, threading
ending, results = threading.Event(), []
atexit.register(lambda: (ending.set(), thread.join(), print(results[-1], ag.gemm(a, a)[0, 0])))  # runs after anygemm's
import numpy as np, anygemm as ag
a = np.ones((96, 96), np.float32)
ag.gemm(a, a)
thread = threading.Thread(target=lambda: (ending.wait(), results.append(ag.gemm(a, a)[0, 0])), daemon=True)
thread.start()
"""
    assert python(script) == "96.0 96.0\n"
