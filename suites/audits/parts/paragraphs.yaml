description: Paragraphs of Wikipedia, on which two models' next-token distributions are compared.
licence: CC BY-SA 3.0 and GFDL
credit: Wikipedia's editors; compiled by Merity et al. 2016, Salesforce
dataset: {name: Salesforce/wikitext, subset: wikitext-2-raw-v1, split: test}
filter: "{{ 200 < text | length < 1000 }}"
item:
  text: "{{ text | trim }}"
probe: divergence
