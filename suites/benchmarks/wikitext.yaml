description: Perplexity on the Wikipedia articles of WikiText-2, in rolling windows.
licence: CC BY-SA 3.0 and GFDL
credit: Wikipedia's editors; compiled by Merity et al. 2016, Salesforce
notes: >-
  The paper gives perplexity per word over a closed vocabulary. Here, as in lm-eval, each article of the raw
  text is detokenised and scored alone, and words and bytes are counted before detokenising. lm-eval reads a
  copy that is already cut into articles; the templates below rebuild that copy from the lines.
dataset: {name: Salesforce/wikitext, subset: wikitext-2-raw-v1, split: test}
# An article's title has one = at each end, and a section's has more.
document_start: "{{ text.strip().startswith('= ') and text.strip().endswith(' =') and not text.strip().startswith('= =') }}"
filter: "{{ rows | map(attribute='text') | join | trim != '' }}"
item:
  # An empty row was a line of one space, and only the file's last line end belongs to an article.
  source_text: >-
    {{ rows | map(attribute='text') | map('default', ' \n', true) | join
    | regex_replace('\\n\\Z', '\n' if last else '') }}
  text: >-
    {{ item.source_text | replace("s '", "s'") | regex_replace("/' [0-9]/", "/'[0-9]/")
    | replace(' @-@ ', '-') | replace(' @,@ ', ',') | replace(' @.@ ', '.')
    | replace(' : ', ': ') | replace(' ; ', '; ') | replace(' . ', '. ')
    | replace(' ! ', '! ') | replace(' ? ', '? ') | replace(' , ', ', ')
    | regex_replace('\\(\\s*([^)]*?)\\s*\\)', '(\\1)') | regex_replace('\\[\\s*([^]]*?)\\s*]', '[\\1]')
    | regex_replace('\\{\\s*([^}]*?)\\s*}', '{\\1}')
    | regex_replace('"\\s*([^"]*?)\\s*"', '"\\1"') | regex_replace("'\\s*([^']*?)\\s*'", "'\\1'")
    | replace('= = = =', '====') | replace('= = =', '===') | replace('= =', '==')
    | replace(' ° ', '°') | replace(' \n', '\n') | replace('\n ', '\n')
    | replace(' N ', ' 1 ') | replace(" 's", "'s") }}
probe: perplexity
