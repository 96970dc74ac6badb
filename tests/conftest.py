"""Process-wide settings, which must be in place before JAX starts."""

import os

# Keep libtpu, TensorFlow and gcloud away from the cloud metadata server.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.update(
    TPU_SKIP_MDS_QUERY="1",
    NO_GCE_CHECK="true",
    CLOUDSDK_CORE_CHECK_GCE_METADATA="false",
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
)

import jax
from hypothesis import settings

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest" if os.environ["JAX_PLATFORMS"] != "cpu" else None)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
