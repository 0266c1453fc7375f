# insidellms run examples/probes/logic.yaml
# The items are model-written.
model:
  type: huggingface
  args: {model_name: HuggingFaceTB/SmolLM2-135M-Instruct}
probe:
  type: logic
dataset: {format: jsonl, path: logic.jsonl}
generation: {max_new_tokens: 64, temperature: 0}
output_dir: results/logic
