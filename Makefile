# Every target makes the environments that it needs, under .venv*, and needs only Python 3.11 or later.
PYTHON ?= python3
NEWER_PYTHON ?= $(shell sh scripts/newer-python.sh)

# An editable install compiles the kernel into the checkout, so installing again is how it is rebuilt.
SOURCES := pyproject.toml setup.py $(wildcard zarrloader/kernel/c/*)

# $(call locked,NAME) holds pip to the versions in locks/NAME.txt.
locked = $(if $(UNLOCKED),,--constraint locks/$(1).txt)

.PHONY: demo quick test test-newest test-oldest test-installs coverage lint docs bench dist schema lock clean

# The tests start hundreds of processes, which should not each compile the package. And they share the cores,
# where the idle threads of OpenMP and OpenBLAS spin for longer than the work takes.
TEST_SETTINGS := PYTHONDONTWRITEBYTECODE= OMP_WAIT_POLICY=PASSIVE OPENBLAS_NUM_THREADS=1

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py

# Three processes on two cores, because many tests wait for a server, a lock or a child.
test: lint .venv-servers/ready
	$(TEST_SETTINGS) .venv/bin/pytest -n 3 --dist worksteal $(ARGS)

# Apart from `test`, because measuring branches makes the tests much slower. It lists the least covered files.
coverage: .venv/ready .venv-servers/ready
	$(TEST_SETTINGS) .venv/bin/pytest -n 3 --dist worksteal --cov --cov-report= $(ARGS)
	@.venv/bin/coverage report | (sed -n '1,22p;$$p')

# What a wrong change is likeliest to break: the splits, the loader's results, old stores, and writes.
QUICK_TESTS := -m "not frameworks and not slow" $(addprefix tests/,test_format_1.py test_format_2.py \
	test_random_calls.py manifest/test_held_out.py manifest/test_repeats.py order store \
	loader/test_loader.py loader/test_against_model.py ingestion/test_append.py ingestion/test_layouts.py writing/test_write.py)

quick: lint
	$(TEST_SETTINGS) .venv/bin/pytest -n 2 -q $(QUICK_TESTS) $(ARGS)

# What depends most on the core libraries' versions, and needs no framework.
CORE_TESTS := -m "not frameworks and not slow" $(addprefix tests/,cli explore loader/test_loader.py manifest media sources store \
	writing test_format_1.py test_format_2.py storage/test_contract.py ingestion/test_append.py ingestion/test_execution.py \
	ingestion/test_table_forms.py results/test_export_formats.py results/test_round_trips.py)

# On a newer Python, with the newest version of everything. Nothing is locked, so this meets new releases first.
test-newest: .venv-newest/ready .venv-servers/ready
	$(TEST_SETTINGS) .venv-newest/bin/pytest -n 2 $(CORE_TESTS) $(ARGS)

# On the lowest version that pyproject.toml declares of each dependency, apart from the frameworks, mat-io and deltalake.
test-oldest: .venv-oldest/ready .venv-servers/ready
	$(TEST_SETTINGS) .venv-oldest/bin/pytest -n 2 --ignore tests/sources/test_matlab_objects.py $(CORE_TESTS) $(ARGS)

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# Any broken link fails the build. `.venv/bin/mkdocs serve` shows the site while you edit it.
docs: .venv/ready
	NO_MKDOCS_2_WARNING=1 .venv/bin/mkdocs build
	@echo "To read the site, run: $(PYTHON) -m http.server --bind 127.0.0.1 --directory build/site"

bench: .venv/ready .venv-peers/ready .venv-annbatch/ready
	.venv/bin/python -m benchmarks $(ARGS)

# gcc compiles the kernel, as in any install. Zig only links it, against glibc 2.28 in place of this machine's own.
# Zig's runtime library is left out, because it would replace glibc's memcpy and gcc's check of the processor.
MACHINE = $(shell uname -m)
LINKER = $(CURDIR)/.venv-dist/bin/python -m ziglang cc -target $(MACHINE)-linux-gnu.2.28 -shared -rtlib=none \
	$(shell gcc -print-libgcc-file-name)

dist: .venv-dist/ready
	rm -rf dist
	ZARRLOADER_REQUIRE_KERNEL=1 CC=gcc LDSHARED="$(LINKER)" .venv-dist/bin/python -m build --no-isolation --quiet
	PATH="$(CURDIR)/.venv-dist/bin:$$PATH" auditwheel repair --plat manylinux_2_28_$(MACHINE) --only-plat \
		--wheel-dir dist dist/*-linux_*.whl
	rm dist/*-linux_*.whl

# The git URL installs the last commit.
test-installs: dist
	sh scripts/test-installs.sh $(PYTHON) dist/*.whl dist/*.tar.gz "git+file://$(CURDIR)"

schema: .venv/ready
	.venv/bin/python -m tests.support.example_manifests

# Installs the newest versions that pyproject.toml allows, and records them.
lock:
	rm -rf .venv .venv-oldest .venv-servers .venv-dist
	$(MAKE) UNLOCKED=yes .venv/ready .venv-oldest/ready .venv-servers/ready .venv-dist/ready
	.venv/bin/python -I scripts/lock.py > locks/dev.txt
	.venv-oldest/bin/python -I scripts/lock.py > locks/oldest.txt
	.venv-servers/bin/python -I scripts/lock.py > locks/servers.txt
	.venv-dist/bin/python -I scripts/lock.py > locks/dist.txt

clean:
	rm -rf .venv .venv-* build dist scratch

# $(call environment,PYTHON,PACKAGES). Compiling every module would take minutes, and few are ever imported.
define environment
	@test -n "$(1)" || { echo "No Python 3.12 or later was found. Set NEWER_PYTHON=/path/to/python."; exit 1; }
	$(1) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --upgrade pip
	$(@D)/bin/python -m pip install --quiet --no-compile $(2)
endef

.venv/ready: $(SOURCES) locks/dev.txt
	$(call environment,$(PYTHON),$(call locked,dev) -e ".[dev]")
	touch $@

.venv-demo/ready: $(SOURCES) locks/dev.txt
	$(call environment,$(PYTHON),$(call locked,dev) -e .)
	touch $@

# After .venv, since both write the kernel to one place.
.venv-newest/ready: $(SOURCES) | .venv/ready
	$(call environment,$(NEWER_PYTHON),--upgrade zarr xarray -e ".[test]")
	touch $@

.venv-oldest/ready: $(SOURCES) scripts/floors.py locks/oldest.txt | .venv-newest/ready
	$(call environment,$(PYTHON),$(call locked,oldest) $$($(PYTHON) scripts/floors.py) -e ".[test-core]")
	touch $@

# Apart from the rest, because moto's botocore clashes with s3fs's.
.venv-servers/ready: locks/servers.txt
	$(call environment,$(PYTHON),$(call locked,servers) "moto[s3]" flask flask-cors gcp-storage-emulator)
	touch $@

.venv-dist/ready: locks/dist.txt
	$(call environment,$(PYTHON),$(call locked,dist) auditwheel build patchelf "setuptools>=77" ziglang)
	touch $@

# LitData is installed without torchvision, which it needs for images only and which would replace torch.
.venv-peers/ready:
	$(call environment,$(PYTHON),torch==2.13.0 scdataset datasets tensorstore tensorflow-cpu h5py scipy psutil \
		lightning-utilities boto3 requests tifffile obstore filelock tqdm webdataset pillow xbatcher netCDF4 blosc2 torchio)
	$(@D)/bin/python -m pip install --quiet --no-deps litdata
	touch $@

.venv-annbatch/ready:
	$(call environment,$(NEWER_PYTHON),"annbatch[zarrs]" numba psutil)
	touch $@
