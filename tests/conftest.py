import os
import shutil

import jax
import pytest
import servers
from hypothesis import HealthCheck, settings

os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")  # for quicker compiling
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
# Cloud clients must never look for real credentials.
os.environ.update(AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy", AWS_EC2_METADATA_DISABLED="true")
os.environ.update(GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false", NO_GCE_CHECK="true", HF_HUB_DISABLE_TELEMETRY="1")


@pytest.fixture(scope="session", autouse=True)
def own_index_folder(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("user-cache"))


@pytest.fixture
def key():
    return jax.random.key(7)


@pytest.fixture
def as_accelerator(monkeypatch):
    """Send CPU devices down the paths of devices with memory of their own."""
    monkeypatch.setattr("jaxload._arrays.HOST_PLATFORMS", set())
    monkeypatch.setattr("jaxload._place.pinned.PINNING_PLATFORMS", {"cpu", "gpu"})


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """The `storage_options` of a real S3 server, which has the bucket `bucket`."""
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS: micromamba install -c conda-forge seaweedfs")
    with servers.seaweed(tmp_path_factory.mktemp("seaweed")) as options:
        yield options
