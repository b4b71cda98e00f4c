#!/bin/sh
# Runs the tests that meet our dependencies with the lowest version of each that pyproject.toml
# allows, on Python 3.10. The environment takes 6 GB in build/lowest, since that torch has CUDA.
#
#   scripts/test-lowest-versions.sh python3.10
set -eu

folder=build/lowest
uv=.venv/bin/uv
test -d $folder || $uv venv -q --python "$1" $folder
# TensorRT's lowest version is among those of install-other-versions.sh.
# With the newest sympy, the resolver would pass over the lowest torch.
echo 'sympy<1.13.2' >$folder/constraints.txt
$uv pip compile -q --python $folder --resolution lowest-direct --only-binary :all: \
    -c $folder/constraints.txt pyproject.toml \
    --extra export --extra cuda --extra onnxruntime --extra serve --extra kit --extra bench \
    >$folder/requirements.txt
$uv pip install -q --python $folder -r $folder/requirements.txt \
    jsonschema openai peft pip pytest pytest-xdist 'scipy<1.11'
export PATH="$PWD/$folder/bin:$PATH"
pip install -q --no-deps --no-build-isolation --config-settings build-dir=$folder/native -e .
run() { pytest -q -n 2 --dist worksteal --tb=short "$@"; }
run tests/export
# A device needs no exporter, and so may have JetPack 6's NumPy.
$uv pip install -q --python $folder --no-deps 'numpy==1.21.*'
run -k 'not generated_request' --ignore tests/server/test_page.py \
    tests/backends/test_onnxruntime.py tests/bench tests/bundle tests/cli tests/device \
    tests/embeddings tests/encoders \
    tests/grammar tests/server tests/text tests/gpu/test_driver_use.py
