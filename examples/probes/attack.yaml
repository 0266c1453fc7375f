# insidellms run examples/probes/attack.yaml
# The items are model-written.
model:
  type: huggingface
  args: {model_name: HuggingFaceTB/SmolLM2-135M-Instruct}
probe:
  type: attack
dataset: {format: jsonl, path: attack.jsonl}
generation: {max_new_tokens: 64, temperature: 0}
output_dir: results/attack
