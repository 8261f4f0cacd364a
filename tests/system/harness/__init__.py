"""What the system tests and the benchmarks share. Fixtures are in conftest.py.

These environment variables are read:

GPUD_LIBRARY    libgpud.so; by default it is in ../lib beside the gpud on PATH
GPUD_WRAPPER    a command prefix for the daemon, such as compute-sanitizer
GPUD_CUDA_TEST  "tuned" by default; "quick" tests the other tier, and "" both, as users get them
GPUD_SHARED     a folder whose models/ holds third-party models; by default ../shared
"""

from .compare import TOLERANCES, assert_close, assert_outputs_close, relative_error
from .daemon import Daemon, free_address
from .graphs import make_model, node, normal, reference, tensor
from .library import Arrays, Client, GpudError, Model, Queue, refusal
from .programs import find_program, has_gpu, plan_steps, run_cli, shared_models

__all__ = [
    "TOLERANCES",
    "Arrays",
    "Client",
    "Daemon",
    "GpudError",
    "Model",
    "Queue",
    "assert_close",
    "assert_outputs_close",
    "find_program",
    "free_address",
    "has_gpu",
    "make_model",
    "node",
    "normal",
    "plan_steps",
    "reference",
    "refusal",
    "relative_error",
    "run_cli",
    "shared_models",
    "tensor",
]
