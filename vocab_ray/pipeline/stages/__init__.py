"""The stages of `adapt` and `finetune`. Each turns inputs into files, and may run on another node."""
