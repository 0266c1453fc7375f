description: Deciding which of two options fills a sentence's blank.
version: 2
licence: CC BY
credit: Sakaguchi et al. 2019, Allen Institute for AI
notes: >-
  The validation split, since the test labels are not public. The paper fine-tunes a classifier; here, as in
  lm-eval, each option fills the blank and the rest of the sentence is scored.
dataset: {name: allenai/winogrande, subset: winogrande_xl, split: validation}
item:
  context:
    - "{{ sentence.split('_', 1)[0] }}{{ option1 }}"
    - "{{ sentence.split('_', 1)[0] }}{{ option2 }}"
  choices: "{{ [sentence.split('_', 1)[1] | trim] * 2 }}"
  answer: "{{ (answer | int) - 1 }}"
fewshot:
  draw_extra: true # lm-eval does so for a task without a test split.
  exclude_duplicates: false # As in lm-eval.
  split: train
  question: "{{ item.context[item.answer] }}"
  answer: "{{ item.choices[item.answer] }}"
probe: multiple_choice
