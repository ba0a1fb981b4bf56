# Kajiura et al.'s text-to-code experiment, at the size of 2 CPU cores. jobs/README.md says how to get the data.
model: google-t5/t5-small
corpus: data/conala.parquet
pairs: data/conala.parquet
task: code
split: {source_column: intent, summary_column: snippet, test_share: 0.2}
splits: [random]
quote_examples: true  # these documents are public

# The corpus is the pairs' own code, without the test set: about 50,000 tokens.
adapt: {text_column: snippet, budget: 250, min_documents: 3, train_tokens: 50000, precision: bfloat16}
variants:
  extension: {slots: none}
  rare: {slots: rare, max_growth: 0}
  composite: {slots: composite, max_growth: 0}
finetune: {epochs: 2, precision: bfloat16, allow_unknown_characters: true}  # T5 lacks { and <
summarize: {batch_size: 128}
