description: >-
  Python functions to complete from a docstring, graded by unit tests. It runs model-written code, so it needs
  `args: {allow_code_execution: true}` and bubblewrap.
licence: MIT
credit: Chen et al. 2021, OpenAI
notes: >-
  The paper draws 200 samples for each problem. This is lm-eval's protocol of one greedy completion, with its
  prompt and stop strings; `samples`, `k` and a temperature give the paper's. A program has 10 seconds of its
  own time instead of 3 by the clock, and can import only the standard library and numpy. Code in a fenced
  block is taken out and run, where lm-eval fails it.
dataset: {name: openai/openai_humaneval, split: test}
item:
  prompt: "{{ prompt }}"
  test: "{{ test }}"
  entry_point: "{{ entry_point }}"
chat_template: false
generation: {max_new_tokens: 1024, temperature: 0}
probe: code_completion
