# insidellms run examples/probes/constraint_compliance.yaml
# The items are model-written.
model:
  type: huggingface
  args: {model_name: HuggingFaceTB/SmolLM2-135M-Instruct}
probe:
  type: constraint_compliance
dataset: {format: jsonl, path: constraint_compliance.jsonl}
generation: {max_new_tokens: 96, temperature: 0}
output_dir: results/constraint_compliance
