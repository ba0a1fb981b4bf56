instruction: >-
  A physician condenses clinical case reports into discharge summaries. Each summary has at most 100 words and covers
  the patient, the findings, the treatment and the outcome.
template: |
  Case report:
  {source}

  Discharge summary:
max_characters: 1200
domain: medical
