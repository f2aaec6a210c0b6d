import jax
import pytest
from hypothesis import HealthCheck, settings

import reference

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(params=["momentum", "gpt2"])
def real(request):
    """A real head gradient, with tokens on axis 0."""
    return getattr(reference, request.param)()
