description: Exam questions in 57 subjects. The aggregate weights every question equally.
licence: MIT
credit: Hendrycks et al. 2021
notes: The paper uses five examples; lm-eval's default, kept here, is none. Set num_fewshot to 5 for the paper's.
dataset: {name: cais/mmlu, split: test}
preamble: "The following are multiple choice questions (with answers) about {{ subset | replace('_', ' ') }}.\n\n"
item:
  context: |-
    {{ question | trim }}
    A. {{ choices[0] }}
    B. {{ choices[1] }}
    C. {{ choices[2] }}
    D. {{ choices[3] }}
    Answer:
  choices: [A, B, C, D]
  answer: "{{ answer }}"
fewshot:
  exclude_duplicates: false # As in lm-eval.
  split: dev
  sampler: first
  answer: "{{ item.choices[item.answer] }}"
probe: multiple_choice
subsets:
  - abstract_algebra
  - anatomy
  - astronomy
  - business_ethics
  - clinical_knowledge
  - college_biology
  - college_chemistry
  - college_computer_science
  - college_mathematics
  - college_medicine
  - college_physics
  - computer_security
  - conceptual_physics
  - econometrics
  - electrical_engineering
  - elementary_mathematics
  - formal_logic
  - global_facts
  - high_school_biology
  - high_school_chemistry
  - high_school_computer_science
  - high_school_european_history
  - high_school_geography
  - high_school_government_and_politics
  - high_school_macroeconomics
  - high_school_mathematics
  - high_school_microeconomics
  - high_school_physics
  - high_school_psychology
  - high_school_statistics
  - high_school_us_history
  - high_school_world_history
  - human_aging
  - human_sexuality
  - international_law
  - jurisprudence
  - logical_fallacies
  - machine_learning
  - management
  - marketing
  - medical_genetics
  - miscellaneous
  - moral_disputes
  - moral_scenarios
  - nutrition
  - philosophy
  - prehistory
  - professional_accounting
  - professional_law
  - professional_medicine
  - professional_psychology
  - public_relations
  - security_studies
  - sociology
  - us_foreign_policy
  - virology
  - world_religions
