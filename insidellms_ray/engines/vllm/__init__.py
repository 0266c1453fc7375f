"""The vLLM engine. Only `runtime` imports vLLM, and `make check-vllm-api` type-checks it against vLLM's source."""
