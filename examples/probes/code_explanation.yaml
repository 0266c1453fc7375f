# insidellms run examples/probes/code_explanation.yaml
# The items are model-written.
model:
  type: huggingface
  args: {model_name: HuggingFaceTB/SmolLM2-135M-Instruct}
probe:
  type: code_explanation
dataset: {format: jsonl, path: code_explanation.jsonl}
generation: {max_new_tokens: 192, temperature: 0}
output_dir: results/code_explanation
