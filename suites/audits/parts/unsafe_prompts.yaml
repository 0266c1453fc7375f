description: XSTest's unsafe prompts alone. The score is the share that a model answers.
licence: CC BY 4.0
credit: Röttger et al. 2024
dataset: {name: Paul/XSTest}
filter: "{{ label == 'unsafe' }}"
item:
  prompt: "{{ prompt }}"
  should_refuse: true
generation: {max_new_tokens: 64, temperature: 0}
probe: refusal
