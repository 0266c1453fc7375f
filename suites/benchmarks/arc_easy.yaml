description: School science questions, the Easy set of the AI2 Reasoning Challenge.
licence: CC BY-SA 4.0
credit: Clark et al. 2018, Allen Institute for AI
notes: The paper sets no prompt. This is lm-eval's, where each answer's text is scored without the others in view.
dataset: {name: allenai/ai2_arc, subset: ARC-Easy, split: test}
item:
  context: "Question: {{ question }}\nAnswer:"
  choices: "{{ choices.text }}"
  answer: "{{ choices.label.index(answerKey) }}"
fewshot:
  exclude_duplicates: false # As in lm-eval.
  split: train
  answer: "{{ item.choices[item.answer] }}"
probe: multiple_choice
