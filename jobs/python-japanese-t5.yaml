# Kajiura et al.'s Japanese-to-Python experiment on Japanese T5. jobs/README.md says how to get the data, and how to convert
# a checkpoint that is published only as a pickle.
model: sonoisa/t5-base-japanese
corpus: data/python-code.parquet
pairs: data/japanese-python.parquet
task: code
split: {source_column: intent, summary_column: snippet, group_column: snippet}
splits: [random]

adapt: {script: Japanese, max_growth: 0, device: cuda}
variants:
  pretraining: {budget: 0}
  extension-2500: {slots: none, budget: 2500, word_list: data/nlp2023_py2500.txt, max_growth: null}
  extension-5000: {slots: none, budget: 5000, word_list: data/nlp2023_py5000.txt, max_growth: null}
  rare-2500: {slots: rare, budget: 2500, word_list: data/nlp2023_py2500.txt, scores: inherit}
  rare-5000: {slots: rare, budget: 5000, word_list: data/nlp2023_py5000.txt, scores: inherit}
  composite-2500: {slots: composite, budget: 2500, word_list: data/nlp2023_py2500.txt, scores: inherit}
  composite-5000: {slots: composite, budget: 5000, word_list: data/nlp2023_py5000.txt, scores: inherit}
finetune: {epochs: 10, batch_pairs: 32, allow_unknown_characters: true}
