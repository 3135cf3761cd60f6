import os

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
# Cloud clients must never look for real credentials.
os.environ.update(AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy", AWS_EC2_METADATA_DISABLED="true")


@pytest.fixture
def key():
    return jax.random.key(7)


@pytest.fixture
def as_accelerator(monkeypatch):
    """Send CPU devices down the paths of devices with memory of their own."""
    monkeypatch.setattr("jaxload._place.transfer.shares_host_memory", lambda device: False)
