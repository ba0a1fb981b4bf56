template: "Python: {source}"
max_characters: 400
metrics: [exact_match, bleu]
