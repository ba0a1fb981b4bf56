instruction: >-
  A physician answers clinical questions from research abstracts. Each answer has at most 100 words and gives only what
  the abstract shows about the question.
template: |
  Clinical question:
  {query}

  Abstract:
  {source}

  Answer from this abstract:
max_characters: 1200
domain: medical
