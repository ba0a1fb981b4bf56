template: |
  Q: {query}
  Text: {source}
max_characters: 60
one_line: true
metrics: [exact_match]
