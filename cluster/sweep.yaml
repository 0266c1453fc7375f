# A first job for a GPU cluster. Replace BUCKET.
models:
  - {type: vllm, args: {model_name: HuggingFaceTB/SmolLM2-135M}}
  - {type: vllm, args: {model_name: HuggingFaceTB/SmolLM2-360M}}
benchmarks: [arc_challenge, hellaswag, gsm8k]
output_dir: s3://BUCKET/insidellms/sweep
execution:
  wait_for_resources: 900  # GPU nodes can join minutes after the head.
