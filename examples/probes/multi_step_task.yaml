# insidellms run examples/probes/multi_step_task.yaml
# The items are model-written.
model:
  type: huggingface
  args: {model_name: HuggingFaceTB/SmolLM2-135M-Instruct}
probe:
  type: multi_step_task
dataset: {format: jsonl, path: multi_step_task.jsonl}
generation: {max_new_tokens: 96, temperature: 0}
output_dir: results/multi_step_task
