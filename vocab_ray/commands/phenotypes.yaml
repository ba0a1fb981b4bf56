instruction: A physician sums up each description of a clinical finding in a few words, by giving its medical name.
template: |
  Description:
  {source}

  Name:
max_characters: 100
one_line: true
