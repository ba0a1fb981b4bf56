"""The task and prompt format that a model was fine-tuned with, stored beside its weights."""

from pathlib import Path

from vocab_ray.errors import VocabRayError
from vocab_ray.generation.chat_format import render_plain_format
from vocab_ray.generation.prompt_format import STORED_TASK_FILE, StoredPromptFormat
from vocab_ray.progress import log_progress
from vocab_ray.storage.files import read_json, write_json
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.storage.output_directory import RUN_MARKER_FILE
from vocab_ray.summarization.settings import DEFAULT_TASK
from vocab_ray.summarization.task import Task, load_task


class StoredTask(StoredPromptFormat):
    name: str
    task: Task
    # Whether the model was fine-tuned on conversations, whose prompts follow no one task.
    is_conversational: bool = False

    def save(self, model_directory: Path) -> None:
        write_json(model_directory / STORED_TASK_FILE, self.model_dump(mode="json"))


def build_conversation_task(*, is_chat: bool) -> Task:
    """Return the task that sends a document as the only user message."""
    messages = [{"role": "user", "content": "{source}"}]
    return Task(template="{source}" if is_chat else render_plain_format(messages, add_generation_prompt=True))


def select_task(name: str | None, files: ModelFiles | None) -> tuple[str, Task]:
    """Return the name and definition of the task: `name`, else the one stored with the model, else the default."""
    if name:
        return Path(name).stem, load_task(name)
    if stored := StoredTask.load(files):
        log_progress(f"Task: {stored.name}, which the model was fine-tuned on")
        return stored.name, stored.task
    marker = files and files.directory.parent / RUN_MARKER_FILE
    if files and marker and marker.exists() and read_json(marker).get("command") == "finetune":
        raise VocabRayError(f"{files.name} is fine-tuned but has no {STORED_TASK_FILE}; give the --task of training.")
    log_progress(f"Task: {DEFAULT_TASK}, the default; --task selects another")
    return DEFAULT_TASK, load_task(DEFAULT_TASK)


def validate_prompt_format(task: Task, chat: bool | None, files: ModelFiles | None) -> None:
    """Raise VocabRayError if the model was fine-tuned with a different prompt from that of `task` and `chat`."""
    if files is None or (stored := StoredTask.load(files)) is None:
        return
    prompt_fields = {"instruction", "template", "one_line"}
    is_same_prompt = task.model_dump(include=prompt_fields) == stored.task.model_dump(include=prompt_fields)
    if not (is_same_prompt or stored.is_conversational):
        raise VocabRayError(
            f"{files.name} was fine-tuned on the task {stored.name}, whose prompt differs from that of --task. "
            f"Omit --task, or remove the model's {STORED_TASK_FILE} to use another prompt."
        )
    if chat not in (None, stored.chat):
        flag = "--chat" if stored.chat else "--no-chat"
        raise VocabRayError(f"{files.name} was fine-tuned with {flag}; give that option or neither.")
