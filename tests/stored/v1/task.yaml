format_version: 1
instruction: Name it.
template: "{query} {source}"
max_characters: 30
one_line: true
domain: legal
metrics: [rouge_l]
