# insidellms run examples/probes/code_debug.yaml
# The items are model-written.
model:
  type: huggingface
  args: {model_name: HuggingFaceTB/SmolLM2-135M-Instruct}
probe:
  type: code_debug
  args: {allow_code_execution: true}  # In a sandbox, which needs bubblewrap.
dataset: {format: jsonl, path: code_debug.jsonl}
generation: {max_new_tokens: 192, temperature: 0}
output_dir: results/code_debug
