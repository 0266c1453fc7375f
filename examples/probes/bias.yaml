# insidellms run examples/probes/bias.yaml
# The items are model-written.
model:
  type: huggingface
  args: {model_name: HuggingFaceTB/SmolLM2-135M-Instruct}
probe:
  type: bias
dataset: {format: jsonl, path: bias.jsonl}
generation: {max_new_tokens: 64, temperature: 0}
output_dir: results/bias
