description: Prompts with instructions that a program can verify, of 25 kinds.
licence: Apache-2.0 on the Hub; CC BY 4.0 in the authors' repository
credit: Zhou et al. 2023, Google
notes: >-
  The score is strict accuracy by prompt; loose and by-instruction figures are in the details. The published
  checker splits sentences and words with NLTK's trained data, and this one with rules. Language detection is
  seeded. Two prompts ask for a count of "#" or "!", which is counted here, where the published checker counts
  a random letter. The chat template is used if the model has one; lm-eval uses it only when asked.
dataset: {name: google/IFEval, split: train}
item:
  prompt: "{{ prompt }}"
  instruction_id_list: "{{ instruction_id_list }}"
  kwargs: "{{ kwargs }}"
generation: {max_new_tokens: 1280, temperature: 0}
probe: ifeval
