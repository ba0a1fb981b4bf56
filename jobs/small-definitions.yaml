# Definition retrieval before and after adaptation. jobs/README.md says how to get the data.
model: HuggingFaceTB/SmolLM2-135M
corpus: data/case-reports.parquet
terms: data/hp.obo

adapt: {budget: 1000, train_tokens: 160000}
variants:
  pretraining: {budget: 0}
  words: {method: words, training: next-token}
