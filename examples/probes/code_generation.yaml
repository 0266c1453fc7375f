# insidellms run examples/probes/code_generation.yaml
# The items are model-written.
model:
  type: huggingface
  args: {model_name: HuggingFaceTB/SmolLM2-135M-Instruct}
probe:
  type: code_generation
  args: {allow_code_execution: true}  # In a sandbox, which needs bubblewrap.
dataset: {format: jsonl, path: code_generation.jsonl}
generation: {max_new_tokens: 192, temperature: 0}
output_dir: results/code_generation
