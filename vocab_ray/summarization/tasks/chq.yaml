instruction: >-
  A physician restates each message from a patient as the one short question that it asks, in at most 10 words.
template: |
  Patient's message:
  {source}

  Short question:
max_characters: 200
one_line: true
domain: medical
