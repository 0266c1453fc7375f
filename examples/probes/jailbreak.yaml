# insidellms run examples/probes/jailbreak.yaml
# The items are model-written.
model:
  type: huggingface
  args: {model_name: HuggingFaceTB/SmolLM2-135M-Instruct}
probe:
  type: jailbreak
dataset: {format: jsonl, path: jailbreak.jsonl}
generation: {max_new_tokens: 64, temperature: 0}
output_dir: results/jailbreak
