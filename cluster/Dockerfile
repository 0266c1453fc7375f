# One image for the head and the workers. Build it from the repository root:
#   docker build -f cluster/Dockerfile -t REGISTRY/insidellms-ray:0.1.0 .
FROM python:3.14-slim AS uv
RUN pip install --no-cache-dir uv

# FlashInfer compiles vLLM's kernels at run time, and needs the nvcc and CUDA headers of the `devel` image.
# Its CUDA version is the one that vLLM's torch uses: the lower bound of cuda-toolkit in constraints.txt.
FROM nvidia/cuda:13.0.3-devel-ubuntu24.04

# Triton compiles its kernel launchers at run time with gcc, the code probes run in bubblewrap,
# KubeRay's health checks call wget, and `ray up` needs ssh and rsync.
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        bubblewrap build-essential ca-certificates openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

# GKE mounts the NVIDIA driver at /usr/local/nvidia. Without it in LD_LIBRARY_PATH, torch finds no GPU.
ENV PATH=/opt/venv/bin:/usr/local/nvidia/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:$LD_LIBRARY_PATH \
    VIRTUAL_ENV=/opt/venv \
    UV_PYTHON_INSTALL_DIR=/opt/python \
    UV_COMPILE_BYTECODE=1 \
    UV_NO_CACHE=1 \
    RAY_USAGE_STATS_ENABLED=0 \
    VLLM_NO_USAGE_STATS=1

# uv's Python builds include Python.h, which Triton needs.
COPY --from=uv /usr/local/bin/uv /usr/local/bin/uv
WORKDIR /opt/source
COPY .python-version pyproject.toml constraints.txt ./
# The dependencies get their own layer. Ray's autoscaler starts AWS instances with boto3.
RUN uv venv --managed-python --seed /opt/venv \
    && uv pip install --constraints constraints.txt --requirements pyproject.toml --extra vllm boto3
COPY . .
RUN uv pip install --no-deps .

# This user has id 1000, like the host's `ubuntu` user, who owns the token and the files that `ray up` mounts.
USER ubuntu
WORKDIR /home/ubuntu
