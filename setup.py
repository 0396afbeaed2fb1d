"""The compiled kernel. Everything else about the package is in pyproject.toml."""

import os
import sysconfig
from glob import glob

from setuptools import Extension, setup

# One wheel serves every Python from 3.11 on, except the free-threaded builds, which have no stable ABI.
has_stable_abi = not sysconfig.get_config_var("Py_GIL_DISABLED")

kernel = Extension(
    "zarrloader.kernel.native",
    sources=sorted(glob("zarrloader/kernel/c/*.c")),
    depends=glob("zarrloader/kernel/c/*.h"),
    extra_compile_args=["-std=gnu11", "-O3", "-Wall", "-Wextra", "-fvisibility=hidden", "-pthread"],
    extra_link_args=["-pthread"],
    py_limited_api=has_stable_abi,
    # Without a compiler an install goes on, and the NumPy version runs. A wheel for others must have the kernel.
    optional=not os.environ.get("ZARRLOADER_REQUIRE_KERNEL"),
)

setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}} if has_stable_abi else {})
