"""The compiled kernel. Everything else about the package is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

kernel = Extension(
    "zarrloader.kernel.native",
    sources=sorted(glob("zarrloader/kernel/c/*.c")),
    depends=glob("zarrloader/kernel/c/*.h"),
    extra_compile_args=["-std=gnu11", "-O3", "-Wall", "-Wextra", "-fvisibility=hidden", "-pthread"],
    extra_link_args=["-pthread"],
    py_limited_api=True,
    # Without a compiler the install goes on, and the NumPy version runs.
    optional=True,
)

setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
