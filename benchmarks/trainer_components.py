"""Forward and backward time of the trainer's LoRA layer and output layer, beside PEFT's and torch's own."""

import peft
import torch
from torch import nn
from torch.utils.benchmark import Timer

from vocab_ray.train.lm_head import PartiallyTrainableLMHead
from vocab_ray.train.lora import LoraLinear
from vocab_ray.train.loss import compute_chunk_cross_entropy

# SmolLM2-135M's feed-forward and output layers, and one step's tokens.
HIDDEN_SIZE, INTERMEDIATE_SIZE, VOCABULARY_SIZE, TOKEN_COUNT = 576, 1536, 49_152, 512


def main() -> None:
    hidden = torch.randn(TOKEN_COUNT, HIDDEN_SIZE, requires_grad=True)
    targets, grad = torch.randint(VOCABULARY_SIZE, (TOKEN_COUNT,)), torch.randn(TOKEN_COUNT, INTERMEDIATE_SIZE)
    linear = nn.Linear(HIDDEN_SIZE, INTERMEDIATE_SIZE, bias=False)
    our_lora = LoraLinear(linear, 32, 2.0)
    peft_lora = peft.get_peft_model(nn.Sequential(linear), peft.LoraConfig(r=32, target_modules=["0"]))
    layer = nn.Linear(HIDDEN_SIZE, VOCABULARY_SIZE, bias=False)
    head = PartiallyTrainableLMHead(layer, torch.arange(VOCABULARY_SIZE))

    def compute_our_loss() -> torch.Tensor:
        return head(hidden, layer.weight, lambda logits, tokens: compute_chunk_cross_entropy(logits, targets[tokens]))

    def compute_torch_loss() -> torch.Tensor:
        options = nn.LinearCrossEntropyOptions()  # selects the chunked implementation
        return nn.functional.linear_cross_entropy(hidden, layer.weight, targets, reduction="sum", options=options)

    contenders = {
        "LoRA, ours": lambda: our_lora(hidden).backward(grad),
        "LoRA, PEFT": lambda: peft_lora(hidden).backward(grad),
        "Output layer with every row trainable, ours": lambda: compute_our_loss().backward(),
        "Output layer with every row trainable, linear_cross_entropy": lambda: compute_torch_loss().backward(),
    }
    print("| Component, in float32 on a CPU | Milliseconds |\n|---|---|")
    for name, run in contenders.items():
        timer = Timer("run()", globals={"run": run}, num_threads=torch.get_num_threads())
        print(f"| {name} | {1000 * timer.blocked_autorange(min_run_time=3).median:.1f} |")


if __name__ == "__main__":
    main()
