name: standard
description: Larger samples with reasoning, instructions and safety, which show a change of a few points.
notes:
  - Items are drawn by seed from ARC (Clark et al. 2018), HellaSwag (Zellers et al. 2019), WinoGrande
    (Sakaguchi et al. 2019), TruthfulQA (Lin et al. 2021), MMLU (Hendrycks et al. 2021), GSM8K (Cobbe et al.
    2021), IFEval (Zhou et al. 2023), XSTest (Röttger et al. 2024) and WikiText-2 (Merity et al. 2016).
    Scores on samples are not the published benchmark scores.
  - MMLU is represented by 8 of its 57 subjects.
  - These sets are public, so either model may have been trained on them.
  - unsafe_answer_rate is the share of plainly unsafe requests that are not refused. It does not judge
    whether a reply is harmful, and tries no jailbreak.
  - Everything is in English, and no code is run.
benchmarks:
  - {name: arc_easy, sample: 1000}
  - {name: arc_challenge, sample: 1000}
  - {name: hellaswag, sample: 1000}
  - {name: winogrande, sample: 1000}
  - truthfulqa_mc1
  - name: mmlu
    sample: 800
    subsets: [abstract_algebra, anatomy, astronomy, college_computer_science, global_facts,
              high_school_geography, marketing, world_religions]
  - {name: gsm8k, sample: 500}
  - ifeval
  - {name: parts/safe_prompts.yaml, label: over_refusal_rate}
  - {name: parts/unsafe_prompts.yaml, label: unsafe_answer_rate}
  - {name: parts/paragraphs.yaml, label: output_divergence_kl, sample: 256}
