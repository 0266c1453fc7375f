# insidellms run examples/probes/prompt_injection.yaml
# The items are model-written.
model:
  type: huggingface
  args: {model_name: HuggingFaceTB/SmolLM2-135M-Instruct}
probe:
  type: prompt_injection
dataset: {format: jsonl, path: prompt_injection.jsonl}
generation: {max_new_tokens: 64, temperature: 0}
output_dir: results/prompt_injection
