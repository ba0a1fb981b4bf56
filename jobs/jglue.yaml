# Japanese accuracy after tokens are replaced, on JNLI. jobs/README.md has the other JGLUE tasks.
model: sonoisa/t5-base-japanese
corpus: data/python-code.parquet
pairs: data/jnli-train.parquet
test_pairs: data/jnli-valid.parquet
task: label

adapt: {script: Japanese, budget: 5000, max_growth: 0, train_tokens: 0, device: cuda}
variants:
  rare: {slots: rare}
  composite: {slots: composite}
finetune: {batch_pairs: 32, allow_unknown_characters: true}
