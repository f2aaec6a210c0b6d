import os

import jax
import jax.experimental
import jax.export
import pytest
import reference
from hypothesis import HealthCheck, settings

from benchmarks import emulation

# The suite's time is nearly all compilation, which these flags cut several times over. Set
# XLA_FLAGS, even to nothing, to test fully optimised code, as .ci/run also does.
_OLD_EMITTER = " --xla_cpu_use_fusion_emitters=false" if jax.__version_info__ < (0, 11) else ""
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0" + _OLD_EMITTER)
os.environ["KERAS_BACKEND"] = "jax"
if not hasattr(jax, "enable_x64"):
    jax.enable_x64 = jax.experimental.enable_x64
# With JAX_PLATFORMS=cuda,cpu the tests run on a GPU, but for those that need a mesh.
jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS") or "cpu")
jax.config.update("jax_num_cpu_devices", 8)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("mesh") and jax.default_backend() != "cpu":
        pytest.skip("It needs the 8 simulated CPU devices.")


@pytest.fixture(params=["momentum", "gpt2"])
def real(request):
    """A real head gradient, with tokens on axis 0."""
    return getattr(reference, request.param)()


@pytest.fixture(autouse=True)
def _marked_platform(request):
    marker = request.node.get_closest_marker("as_on")
    with emulation.as_on(marker.args[0] if marker else "cpu"):
        yield


@pytest.fixture(params=emulation.ACCELERATORS)
def accelerator(request):
    """The test runs the program of a GPU, and then of a TPU."""
    with emulation.as_on(request.param):
        yield request.param
