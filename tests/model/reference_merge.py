"""Random trained weights, merged into a loaded model as the reference for the export."""

import torch
from transformers.pytorch_utils import Conv1D

from vocab_ray.model.export import export_model, validate_exportable
from vocab_ray.model.loading import has_tied_embeddings, load_model
from vocab_ray.model.resizing import resize_embeddings
from vocab_ray.storage.model_files import ModelFiles

LORA_SCALE = 2.0


@torch.no_grad()
def export_random_update(base_directory, edit, output_directory, seed=0):
    """Export adapters on every second untied linear layer and new rows. Return the model that the export must equal."""
    model, base = load_model(base_directory), ModelFiles.from_directory(base_directory)
    resize_embeddings(model, edit)
    torch.manual_seed(seed)
    weights, output_layer = (
        [getattr(module, "weight", None) for module in model.modules()],
        model.get_output_embeddings(),
    )
    layers = [
        (name, layer)
        for name, layer in model.base_model.named_modules()
        if type(layer) in (torch.nn.Linear, Conv1D)
        and layer is not output_layer
        and sum(weight is layer.weight for weight in weights) == 1
    ][seed % 2 :: 2]
    trained = {}
    for name, layer in layers:
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        up, down = 0.05 * torch.randn(weight.shape[0], 2), 0.05 * torch.randn(2, weight.shape[1])
        trained |= {f"{name}.up": up, f"{name}.down": down}
        weight.copy_(weight.float() + LORA_SCALE * up @ down)
    matrices = {"input": model.get_input_embeddings().weight, "output": output_layer.weight}
    for name in ["input"] if has_tied_embeddings(model) else ["input", "output"]:
        trained[name] = 0.1 * torch.randn(len(edit.ids), matrices[name].shape[1])
        if name == "output" and edit.is_read_only:
            trained[name][:] = matrices[name][300:364].float().mean(0)
        matrices[name][edit.ids] = trained[name].to(matrices[name])
    validate_exportable(base, edit, [name for name, _ in layers])
    output_directory.mkdir(exist_ok=True)
    export_model(base, edit, trained, edit.ids, LORA_SCALE, output_directory)
    return model
