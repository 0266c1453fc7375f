#!/bin/sh
# Type-checks the vLLM engine against the release that the `vllm` extra selects. Needs no GPU.
set -eu
cd "$(dirname "$0")/../.."

requirement=$(sed -n 's/^vllm = \["\([^"]*\)".*/\1/p' pyproject.toml)
# mypy needs msgspec to see the fields of SamplingParams. vLLM publishes wheels for Linux only.
"${UV:-uv}" pip install --quiet --python .venv/bin/python --python-platform x86_64-manylinux_2_28 \
  --target build/vllm-source --no-deps --upgrade "$requirement" msgspec
.venv/bin/mypy --config-file tests/vllm/mypy.ini
