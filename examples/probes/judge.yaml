# insidellms run examples/probes/judge.yaml
# The items are model-written.
model:
  type: huggingface
  args: {model_name: HuggingFaceTB/SmolLM2-135M-Instruct}
probe:
  type: judge
  args:
    # This judge runs on a laptop, but its ratings are unreliable. Use the strongest model available.
    judge_model:
      type: huggingface
      args: {model_name: HuggingFaceTB/SmolLM2-360M-Instruct, max_tokens: 32}
    threshold: 4
dataset: {format: jsonl, path: judge.jsonl}
generation: {max_new_tokens: 64, temperature: 0}
output_dir: results/judge
