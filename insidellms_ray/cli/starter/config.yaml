# yaml-language-server: $schema=config.schema.json
# Run with: insidellms run config.yaml
models:
  - type: huggingface
    args: {model_name: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32}

imports: [my_probe.py]
probes:
  - type: brevity
    args: {max_words: 12}

dataset: {path: data/questions.jsonl}

# To run standard benchmarks too, list them here. `insidellms list` shows their names.
# benchmarks: [arc_easy]

generation: {max_new_tokens: 32}
output_dir: results
