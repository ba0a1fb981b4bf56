"""Peak memory and time of exporting a single-shard model, beside an idle process and beside load-and-save."""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers
from measuring import measure

_PREAMBLE = """
import sys, torch
from pathlib import Path
from vocab_ray.model.export import export_model
from vocab_ray.model.loading import load_model
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.vocabulary.edit import ChangedRow, VocabularyEdit
from transformers import LlamaForCausalLM
base, output_directory = Path(sys.argv[1]), Path(sys.argv[2])
with torch.device("meta"):
    layers = LlamaForCausalLM(LlamaForCausalLM.config_class.from_pretrained(base)).model.named_modules()
trained = {name: torch.randn(1000, 2048) for name in ("input", "output")}
for name, layer in layers:
    if isinstance(layer, torch.nn.Linear):
        trained |= {f"{name}.up": torch.randn(layer.out_features, 8), f"{name}.down": torch.randn(8, layer.in_features)}
edit = VocabularyEdit(32000, tuple(ChangedRow(32000 + i, "", (i, i + 1), 1, None, "added") for i in range(1000)), ())
"""
_PROGRAMS = {
    "Idle, with the trained weights": "",
    "Export": "export_model(ModelFiles.from_directory(base), edit, trained, edit.ids, 2.0, output_directory)",
    "Load and save, without merging": "load_model(base).save_pretrained(output_directory)",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=20)
    shape = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": parser.parse_args().layers}
    with tempfile.TemporaryDirectory() as base, tempfile.TemporaryDirectory() as output_directory:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                transformers.LlamaConfig(**shape), dtype=torch.bfloat16
            )
        model = model.to_empty(device="cpu").requires_grad_(False)
        for parameter in model.parameters():
            parameter.fill_(0.01)
        model.save_pretrained(base)
        del model
        print(f"Checkpoint: {Path(base, 'model.safetensors').stat().st_size / 1e9:.2f} GB")
        for name, program in _PROGRAMS.items():
            seconds, gigabytes = measure(["-c", _PREAMBLE + program, base, output_directory])
            print(f"| {name} | {gigabytes:.2f} GB | {seconds:.0f} s |", flush=True)


if __name__ == "__main__":
    main()
