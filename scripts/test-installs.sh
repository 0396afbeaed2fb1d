#!/bin/sh
# test-installs.sh PYTHON SOURCE...: install each source into a new environment, and run the README there.
set -eu
python=$1
shift
unset PYTHONPATH
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

for source in "$@"; do
    echo "Installing $source"
    "$python" -m venv --clear "$folder"
    "$folder/bin/python" -m pip install --quiet --no-compile "$source"
    "$folder/bin/python" "$(dirname "$0")/run_readme.py"
done
