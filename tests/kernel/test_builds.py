"""The kernel as it is built elsewhere: under the sanitizers, for other processors, from an sdist, and not at all."""

import os
import shutil
import subprocess
import sysconfig
import zipfile

import pytest

from tests.support import PROJECT, run, write_parts
from zarrloader import kernel

#: The C++ library is preloaded too, or the sanitizer could not intercept the exceptions of a library loaded later.
RUNTIMES = ("libasan.so", "libstdc++.so")
#: Other packages' pytest plugins import those packages, which takes seconds under the sanitizers.
ONLY_OUR_PLUGINS = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "pytest_timeout"}
WITH_ANOTHER_BUILD = """
import importlib.util, sys, pytest
spec = importlib.util.spec_from_file_location("zarrloader.kernel.native", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
from zarrloader.kernel import compiled
assert compiled.native.__file__ == sys.argv[1]
sys.exit(pytest.main(["-q", "-x", "--capture=sys", "-p", "no:cacheprovider", *sys.argv[2:]]))
"""


def test_the_compiled_kernel_is_what_the_other_tests_run():
    assert kernel.COMPILED


@pytest.mark.slow
@pytest.mark.parametrize("variant", [[], ["-DPORTABLE"]], ids=["native", "portable"])
def test_the_sanitizers_find_nothing(variant, tmp_path):
    library = tmp_path / "native.so"
    flags = ["-std=gnu11", "-O2", "-g", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-pthread"]
    sanitizers = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    sources = sorted(PROJECT.glob("zarrloader/kernel/c/*.c"))
    include = f"-I{sysconfig.get_paths()['include']}"
    subprocess.run(["gcc", *flags, *sanitizers, *variant, include, *sources, "-o", library], check=True)

    runtimes = [subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True) for name in RUNTIMES]
    settings = ONLY_OUR_PLUGINS | {
        "LD_PRELOAD": " ".join(map(str.strip, runtimes)),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",  # Python itself leaks at exit
        "PYTHONMALLOC": "malloc",
    }
    tests = [
        "tests/kernel/test_functions.py",
        "tests/kernel/test_blosc.py",
        "tests/kernel/test_boxes.py",
        "tests/store/test_damage.py",
        "-k",
        "not numpy",
    ]
    run("-c", WITH_ANOTHER_BUILD, library, *tests, f"--basetemp={tmp_path / 'inner'}", env=os.environ | settings)


@pytest.mark.slow
def test_the_loader_passes_its_tests_without_the_kernel(tmp_path):
    """Only a few files are run, because test_functions.py already compares each function of the two kernels."""
    tests = ["tests/loader/test_loader.py", "tests/test_format_1.py", "tests/store/test_damage.py"]
    settings = os.environ | ONLY_OUR_PLUGINS | {"ZARRLOADER_KERNEL": "numpy"}
    assert run("-c", "from zarrloader import kernel; print(kernel.NAME)", env=settings).stdout == "numpy\n"
    run("-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'inner'}", *tests, env=settings)


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    shutil.copytree(PROJECT / "zarrloader", folder / "zarrloader", ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(PROJECT / name, folder)
    return folder


@pytest.mark.frameworks
def test_a_wheel_for_others_is_not_built_without_the_kernel(source, tmp_path):
    settings = os.environ | {"CC": "no-such-compiler", "ZARRLOADER_REQUIRE_KERNEL": "1"}
    failed = run("-m", "build", "--no-isolation", "--wheel", "--outdir", tmp_path, source, env=settings, status=1)
    assert "no-such-compiler" in failed.stdout + failed.stderr
    assert not list(tmp_path.glob("*.whl"))


@pytest.mark.frameworks
@pytest.mark.parametrize(("compiler", "expected"), [("gcc", "compiled"), ("no-such-compiler", "numpy")])
def test_a_wheel_from_the_sdist_works_outside_the_checkout(compiler, expected, source, tmp_path):
    run("-m", "build", "--no-isolation", "--outdir", tmp_path, source, env=os.environ | {"CC": compiler})
    with zipfile.ZipFile(next(tmp_path.glob("*-cp311-abi3-*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")

    write_parts(tmp_path / "raw", 100)
    code = (
        "import zarrloader as zl; repo = zl.ingest('raw', 'repo'); repo.report('report.html');"
        "print(zl.__file__, repo.info()['kernel'], sum(len(batch['x']) for batch in repo.loader()))"
    )
    # Without `site`, whose hook for the checkout would supply what the wheel lacks.
    path = os.pathsep.join([str(tmp_path / "site"), sysconfig.get_paths()["purelib"]])
    output = run("-S", "-c", code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}).stdout
    assert output == f"{tmp_path}/site/zarrloader/__init__.py {expected} 100\n"
    assert (tmp_path / "site/zarrloader/py.typed").exists()
