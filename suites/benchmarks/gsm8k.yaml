description: Arithmetic word problems of several steps.
licence: MIT
credit: Cobbe et al. 2021, OpenAI
notes: >-
  The paper fine-tunes and allows a calculator. This is lm-eval's prompt, with five training problems drawn
  for each question. Accuracy comes from the logic probe's grader; strict_match and flexible_extract are
  lm-eval's two figures.
dataset: {name: openai/gsm8k, subset: main, split: test}
item:
  prompt: "Question: {{ question }}\nAnswer:"
  expected: "{{ answer.split('#### ')[-1] }}"
fewshot:
  exclude_duplicates: false # As in lm-eval.
  count: 5
  split: train
  answer: "{{ answer }}"
chat_template: false
generation:
  max_new_tokens: 256
  temperature: 0
  stop: ["Question:", "</s>", "<|im_end|>"]
probe:
  type: exact_match
  args:
    grader: logic
    extract:
      strict_match: {pattern: '#### (-?[0-9.,]+)'}
      flexible_extract: {pattern: '-?[$0-9.,]{2,}|-?[0-9]+', last: true}
    ignore: ['[,$]', '\.$']
