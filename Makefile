# Every target makes the environments that it needs, under .venv*, and needs only Python 3.11 or later.
PYTHON ?= python3
NEWER_PYTHON ?= $(shell sh scripts/newer-python.sh)

# An editable install compiles the kernel into the checkout, so installing again is how it is rebuilt.
SOURCES := pyproject.toml setup.py $(wildcard zarrloader/kernel/c/*)

.PHONY: demo test test-newest test-oldest lint bench schema clean

# The tests start hundreds of processes, which should not each compile the package. And they share the cores,
# where the idle threads of OpenMP and OpenBLAS spin for longer than the work takes.
TEST_SETTINGS := PYTHONDONTWRITEBYTECODE= OMP_WAIT_POLICY=PASSIVE OPENBLAS_NUM_THREADS=1

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py

test: lint .venv-servers/ready
	$(TEST_SETTINGS) .venv/bin/pytest -n 2 $(ARGS)

# What depends most on the core libraries' versions, and needs no framework.
CORE_TESTS := -m "not frameworks and not slow" $(addprefix tests/,cli explore loader/test_loader.py manifest sources store \
	writing test_format_1.py test_format_2.py storage/test_contract.py ingestion/test_append.py ingestion/test_execution.py \
	ingestion/test_table_forms.py)

# On a newer Python, which resolves the newest zarr and xarray.
test-newest: .venv-newest/ready .venv-servers/ready
	$(TEST_SETTINGS) .venv-newest/bin/pytest -n 2 $(CORE_TESTS) $(ARGS)

# On the lowest version that pyproject.toml declares of each core dependency.
test-oldest: .venv-oldest/ready .venv-servers/ready
	$(TEST_SETTINGS) .venv-oldest/bin/pytest -n 2 --ignore tests/sources/test_matlab_objects.py $(CORE_TESTS) $(ARGS)

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

bench: .venv/ready .venv-peers/ready .venv-annbatch/ready
	.venv/bin/python -m benchmarks $(ARGS)

schema: .venv/ready
	.venv/bin/python -m tests.support.example_manifests

clean:
	rm -rf .venv .venv-* scratch

# $(call environment,PYTHON,PACKAGES)
define environment
	@test -n "$(1)" || { echo "No Python 3.12 or later was found. Set NEWER_PYTHON=/path/to/python."; exit 1; }
	$(1) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --upgrade pip
	$(@D)/bin/python -m pip install --quiet $(2)
endef

.venv/ready: $(SOURCES)
	$(call environment,$(PYTHON),-e ".[dev]")
	touch $@

.venv-demo/ready: $(SOURCES)
	$(call environment,$(PYTHON),-e .)
	touch $@

# After .venv, since both write the kernel to one place.
.venv-newest/ready: $(SOURCES) | .venv/ready
	$(call environment,$(NEWER_PYTHON),--upgrade zarr xarray -e ".[test]")
	touch $@

.venv-oldest/ready: $(SOURCES) scripts/floors.py | .venv-newest/ready
	$(call environment,$(PYTHON),$$($(PYTHON) scripts/floors.py) -e ".[test-core]")
	touch $@

# Apart from the rest, because moto's botocore clashes with s3fs's.
.venv-servers/ready:
	$(call environment,$(PYTHON),"moto[s3]" flask flask-cors gcp-storage-emulator)
	touch $@

# LitData is installed without torchvision, which it needs for images only and which would replace torch.
.venv-peers/ready:
	$(call environment,$(PYTHON),torch==2.13.0 scdataset datasets tensorstore tensorflow-cpu h5py scipy psutil \
		lightning-utilities boto3 requests tifffile obstore filelock tqdm webdataset pillow xbatcher netCDF4)
	$(@D)/bin/python -m pip install --quiet --no-deps litdata
	touch $@

.venv-annbatch/ready:
	$(call environment,$(NEWER_PYTHON),"annbatch[zarrs]" numba psutil)
	touch $@
