"""The SYCL back end: Intel's CPU runtime from wheels, and any other SYCL device that dpctl finds."""

from .runtime import register_cpu_runtime

register_cpu_runtime()
