# Four trials on 2 CPU cores, two at a time. jobs/README.md says how to get the data.
model: HuggingFaceTB/SmolLM2-135M
corpus: data/case-reports.parquet

adapt: {train_tokens: 64000}
sweep:
  space:
    method: [words, phrases]
    budget: [200, 400]
  at_once: 2
