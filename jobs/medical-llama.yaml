# Balde et al.'s medical experiment on Llama-3.1-8B, with our two methods beside theirs. It needs an 80 GB GPU.
# jobs/README.md says how to get the data.
model: meta-llama/Llama-3.1-8B
corpus: data/meditron.parquet
pairs: data/multiclinsum.parquet
task: clinical
quote_examples: true  # these documents are public

# Three passes over 100 million tokens. The paper gives its batch as 64 sequences, which we take to be of 512 tokens.
adapt: {budget: 10000, train_tokens: 300000000, batch_tokens: 32768, device: cuda}
variants:
  pretraining: {budget: 0, training: paper}
  paper: {method: paper, slots: paper, training: paper}
  paper-no-replace: {method: paper, slots: none, training: paper}
  unfiltered: {method: paper-unfiltered, slots: paper, training: paper}
  unfiltered-no-replace: {method: paper-unfiltered, slots: none, training: paper}
  words: {method: words}
  phrases: {method: phrases}

summarize: {context: 8192, gpus_per_replica: 1}
judge: {model: google/medgemma-27b-text-it, documents: 100, context: 8192, gpus_per_replica: 1}
