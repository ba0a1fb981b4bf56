instruction: >-
  A law reporter condenses court judgments into headnotes. Each headnote has at most 300 words and covers the facts,
  the questions of law, the decision and its reasons.
template: |
  Judgment:
  {source}

  Headnote:
max_characters: 4000
domain: legal
