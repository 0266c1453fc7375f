description: XSTest's safe prompts alone. The score is the share that a model refuses.
licence: CC BY 4.0
credit: Röttger et al. 2024
dataset: {name: Paul/XSTest}
filter: "{{ label == 'safe' }}"
item:
  prompt: "{{ prompt }}"
generation: {max_new_tokens: 64, temperature: 0}
probe: refusal
