description: Choosing the plausible ending of an everyday scene.
version: 2
licence: MIT
credit: Zellers et al. 2019
notes: >-
  The validation split, since the test labels are not public. As in lm-eval, the activity's label goes first
  and wikiHow's bracketed markers are removed. The usual figure is accuracy_norm.
dataset: {name: Rowan/hellaswag, split: validation}
item:
  context: >-
    {{ (activity_label ~ ': ' ~ ctx_a ~ ' ' ~ ctx_b.capitalize())
    | trim | replace(' [title]', '. ') | regex_replace('\\[.*?\\]', '') | replace('  ', ' ') }}
  choices: >-
    {{ endings | map('trim') | map('replace', ' [title]', '. ')
    | map('regex_replace', '\\[.*?\\]', '') | map('replace', '  ', ' ') }}
  answer: "{{ label | int(-1) }}"
fewshot:
  draw_extra: true # lm-eval does so for a task without a test split.
  exclude_duplicates: false # As in lm-eval.
  split: train
  answer: "{{ item.choices[item.answer] }}"
probe: multiple_choice
