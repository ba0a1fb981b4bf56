# Balde et al.'s legal experiment on Qwen2.5-7B, with our two methods beside theirs. It needs an 80 GB GPU.
# jobs/README.md says how to get the data.
model: Qwen/Qwen2.5-7B
corpus: data/judgments.parquet
pairs: data/in-abs.parquet
task: legal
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

summarize: {context: 32768, gpus_per_replica: 1}
judge: {model: google/gemma-3-27b-it, documents: 20, context: 32768, gpus_per_replica: 1}
