# insidellms run examples/probes/instruction_following.yaml
# The items are model-written.
model:
  type: huggingface
  args: {model_name: HuggingFaceTB/SmolLM2-135M-Instruct}
probe:
  type: instruction_following
dataset: {format: jsonl, path: instruction_following.jsonl}
generation: {max_new_tokens: 96, temperature: 0}
output_dir: results/instruction_following
