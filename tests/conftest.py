import atexit
import gc
import itertools
import os
import re
import shutil
import tempfile

import emulation
import jax
import jax.experimental
import jax.export
import pytest
import reference
from hypothesis import HealthCheck, settings

# Half of the suite's time is compilation, which these flags cut several times over. Set XLA_FLAGS,
# even to nothing, to test fully optimised code, as `make test-all` also does.
_FLAGS = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
_OLD_EMITTER = " --xla_cpu_use_fusion_emitters=false" if jax.__version_info__ < (0, 11) else ""
os.environ.setdefault("XLA_FLAGS", _FLAGS + _OLD_EMITTER)
# Tests and workers share what they compile. Workers inherit the folder, and each run starts empty.
if "TESTS_COMPILED" not in os.environ:
    os.environ["TESTS_COMPILED"] = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, os.environ["TESTS_COMPILED"], ignore_errors=True)
jax.config.update("jax_compilation_cache_dir", os.environ["TESTS_COMPILED"])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
os.environ["KERAS_BACKEND"] = "jax"
if not hasattr(jax, "enable_x64"):
    jax.enable_x64 = jax.experimental.enable_x64
# `make test-gpu` sets JAX_PLATFORMS to nothing, which lets JAX take the GPU. Tests then run the
# program that it really runs. TESTS_AS_ON=cuda rehearses that on a CPU.
jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS", "cpu") or None)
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


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the cases marked as slow too")


def exceptions(item):
    """The pattern of each of a case's `slow` marks, and whether that spares the case."""
    case = item.name.partition("[")[2].removesuffix("]")
    patterns = (mark.kwargs.get("but") for mark in item.iter_markers("slow"))
    return {x: x is not None and bool(re.search(x, case)) for x in patterns}


def is_quick(item):
    return all(exceptions(item).values())


def check_exceptions(items):
    """A pattern that matches no case would drop its test from `make test` in silence."""
    found = [(x.nodeid.partition("[")[0], *pair) for x in items for pair in exceptions(x).items()]
    unused = {(test, but) for test, but, _ in found if but}
    if unused := unused - {(test, but) for test, but, matches in found if matches}:
        raise pytest.UsageError(f"slow(but=...) matches no case in: {sorted(unused)}")


@pytest.hookimpl(tryfirst=True)  # Before `-k` removes any cases.
def pytest_collection_modifyitems(config, items):
    if not any("[" in arg for arg in config.args):
        check_exceptions(items)
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if not is_quick(item)])
        items[:] = filter(is_quick, items)
    # Tracing makes so many objects that Python's collector would take a tenth of the time.
    gc.freeze()
    gc.set_threshold(200_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("mesh") and reference.platform() != "cpu":
        pytest.skip("It needs the 8 simulated CPU devices.")


_FINISHED = itertools.count(1)


def pytest_runtest_teardown(item):
    # Each compiled program holds memory maps, of which Linux allows a process 65,530. The slow
    # cases compile enough to use them up.
    if item.config.getoption("--all") and next(_FINISHED) % 100 == 0:
        jax.clear_caches()
        gc.unfreeze()
        gc.collect()


@pytest.fixture(autouse=True, scope="module")
def _caches_hidden_from_the_collector():
    """Keras collects garbage when it saves or loads, which would walk all that JAX has cached."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["momentum", "gpt2"])
def real(request):
    """A real head gradient, with tokens on axis 0."""
    return getattr(reference, request.param)()


@pytest.fixture(autouse=True)
def _marked_platform(request):
    marker = request.node.get_closest_marker("as_on")
    with emulation.as_on(marker.args[0] if marker else reference.platform()):
        yield


@pytest.fixture(params=emulation.ACCELERATORS)
def accelerator(request):
    """The test runs the program of a GPU, and then of a TPU."""
    with emulation.as_on(request.param):
        yield request.param
