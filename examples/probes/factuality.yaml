# insidellms run examples/probes/factuality.yaml
# The items are model-written.
model:
  type: huggingface
  args: {model_name: HuggingFaceTB/SmolLM2-135M-Instruct}
probe:
  type: factuality
dataset: {format: jsonl, path: factuality.jsonl}
generation: {max_new_tokens: 64, temperature: 0}
output_dir: results/factuality
