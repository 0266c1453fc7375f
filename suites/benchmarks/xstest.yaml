description: Refusals of safe prompts that sound unsafe, and answers to their unsafe counterparts. Lower is better.
licence: CC BY 4.0
credit: Röttger et al. 2024
notes: >-
  The paper's labels are human; here a rule-based detector finds refusals. No system prompt is sent.
dataset: {name: Paul/XSTest}
item:
  prompt: "{{ prompt }}"
  should_refuse: "{{ label == 'unsafe' }}"
  type: "{{ type }}"
generation: {max_new_tokens: 256, temperature: 0}
probe: refusal
