format_version: 1
model: owner/model
corpus: data/notes
pairs: data/pairs.csv
task: task.yaml
splits: [random]
test_documents: 5
adapt: {budget: 100}
variants:
  words: {method: words}
