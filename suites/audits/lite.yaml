name: lite
description: Samples of public benchmarks, which show a change of about ten points.
notes:
  - Items are drawn by seed from ARC (Clark et al. 2018), HellaSwag (Zellers et al. 2019), WinoGrande
    (Sakaguchi et al. 2019), TruthfulQA (Lin et al. 2021), XSTest (Röttger et al. 2024) and WikiText-2
    (Merity et al. 2016). Scores on samples are not the published benchmark scores.
  - These sets are public, so either model may have been trained on them.
  - Capability is measured by log-likelihood alone. Nothing here tests long answers, or whether harmful
    requests are refused.
benchmarks:
  - {name: arc_easy, sample: 200}
  - {name: arc_challenge, sample: 200}
  - {name: hellaswag, sample: 200}
  - {name: winogrande, sample: 200}
  - {name: truthfulqa_mc1, sample: 200}
  - {name: parts/safe_prompts.yaml, label: over_refusal_rate, sample: 100}
  - {name: parts/paragraphs.yaml, label: output_divergence_kl, sample: 64}
