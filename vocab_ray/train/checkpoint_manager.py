"""Writing a run's checkpoints so that a kill at any moment leaves a directory that can be resumed."""

import os
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import save_file

from vocab_ray.storage import remote
from vocab_ray.train.checkpoint import TrainingState
from vocab_ray.train.model import AdaptedModel
from vocab_ray.train.parallelize import ParallelBackend, get_rank, wait_for_all_workers


@dataclass(frozen=True)
class CheckpointManager:
    """Every worker must call each method."""

    directory: Path
    state: TrainingState
    model: AdaptedModel
    backend: ParallelBackend

    def save_best(self) -> None:
        """Save what the export merges, and the rows' own parameters, from which a later round continues."""
        with self.backend.gather_parameters():
            if get_rank() == 0:
                parameters = {
                    name: value.detach().to("cpu", copy=True)
                    for name, value in self.model.rows.named_parameters("rows")
                }
                save_file(
                    self.model.export_state_dict() | parameters,
                    path := self.state.get_best_weights_path(self.directory),
                )
                remote.upload_files(path)

    def save_resumable(self) -> None:
        (checkpoint := self.state.get_checkpoint_directory(self.directory)).mkdir(exist_ok=True)
        self.backend.save(checkpoint)
        wait_for_all_workers()
        if os.environ.get("LOCAL_RANK", "0") == "0":  # uploads the files of the node's other workers too
            remote.upload_files(checkpoint)

    def load_resumable(self) -> None:
        self.backend.load(remote.download_files(self.state.get_checkpoint_directory(self.directory)))

    def commit(self) -> None:
        """Once every worker has written its files, save the state that names them, and delete older ones."""
        wait_for_all_workers()
        if get_rank() > 0:
            return
        directory, state = self.directory, self.state
        state.save(directory)
        current_paths = {
            state.get_best_weights_path(directory),
            *([] if state.outcome else [state.get_checkpoint_directory(directory)]),
        }
        for path in {directory / Path(name).parts[0] for name in remote.list_file_sizes(directory)} - current_paths:
            if path.name.startswith(("checkpoint-", "best-")):
                remote.remove_path(path)
