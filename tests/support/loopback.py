"""Settings that keep every cloud client on this machine. They must be set before any client is made."""

import os
import sys

NOWHERE = "http://127.0.0.1:9"
SETTINGS = {
    "STORAGE_EMULATOR_HOST": NOWHERE,
    "FSSPEC_GS_TOKEN": "anon",
    "FSSPEC_GCS_TOKEN": "anon",
    "NO_GCE_CHECK": "true",
    # An older gcsfs asks the metadata server in spite of that.
    **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP"), NOWHERE.removeprefix("http://")),
    "GCSFS_NO_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "GOOGLE_AUTH_TOKEN_FOR_TESTING": "test",
    "TENSORSTORE_GCS_HTTP_URL": NOWHERE,
    "AWS_ENDPOINT_URL": NOWHERE,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "JAX_PLATFORMS": "cpu",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if os.uname().sysname == "Darwin" else "lo",
}


def confine():
    os.environ.update(SETTINGS)
    # fsspec reads its settings when it is imported, which a pytest plugin does before any of our code runs.
    if config := sys.modules.get("fsspec.config"):
        config.set_conf_env(config.conf)
