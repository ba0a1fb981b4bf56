# The whole comparison on 2 CPU cores. jobs/README.md says how to get the data.
model: HuggingFaceTB/SmolLM2-135M
corpus: data/case-reports.parquet
pairs: data/multiclinsum.parquet
task: clinical
test_documents: 10
quote_examples: true  # these documents are public

adapt: {budget: 1000, train_tokens: 160000}
variants:
  pretraining: {budget: 0}
  # The paper's rate of 2e-5 is for 300 million tokens; this one suits so short a run best.
  paper: {method: paper, slots: paper, training: paper, learning_rate: 3.0e-4}
  words: {method: words}
  phrases: {method: phrases}

# Small substitutes for the paper's encoders.
summarize: {retriever: bm25, context: 3072}
score: {encoder: distilbert/distilbert-base-uncased}
