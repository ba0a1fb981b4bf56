"""The Ray Serve application of `serve` and of the files in actors/."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from vocab_ray.cluster.connection import Cluster
from vocab_ray.cluster.executor import Executor, select_executor
from vocab_ray.data.pairs import Pair, spool_pairs
from vocab_ray.errors import VocabRayError
from vocab_ray.evaluation.embeddings import embed_in_batches
from vocab_ray.evaluation.generation import allocate_replicas
from vocab_ray.generation.generator import GeneratorSpec
from vocab_ray.generation.settings import EngineSettings
from vocab_ray.pipeline.settings import ServeOptions
from vocab_ray.serving.access import AccessPolicy
from vocab_ray.serving.app import build_app
from vocab_ray.serving.judge import JudgeHandler
from vocab_ray.serving.model import GenerationCounters, ReplicaPool, ServedModel
from vocab_ray.serving.settings import ServeSettings
from vocab_ray.serving.summarizer import SummarizeHandler
from vocab_ray.settings import StrPath, parse_options
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.storage.records import map_records
from vocab_ray.summarization.demonstrations import DemonstrationIndex, find_retriever, get_retrieval_text
from vocab_ray.summarization.settings import DEFAULT_TASK, PromptSettings
from vocab_ray.summarization.stored_task import select_task, validate_prompt_format
from vocab_ray.summarization.task import Task, load_task


def application(options: dict[str, Any]) -> Any:
    """Build the application that the files in actors/ import. Their `args` are the options of `serve`."""
    if "model" not in options:
        raise VocabRayError("The application's args must name a model.")
    options = {"address": "auto"} | options
    model = options.pop("model")
    settings = parse_options(ServeOptions, options)
    return Service.from_options(model, settings).build_application(select_executor(Cluster(settings.cluster.address)))


@dataclass(frozen=True)
class Service:
    """Validated in the calling process, then pickled to the ingress replica."""

    settings: ServeSettings
    access_policy: AccessPolicy
    generators: dict[str, GeneratorSpec]  # the model, then any base, by the value of its option
    task_name: str
    task: Task
    prompt_settings: PromptSettings
    demonstration_pool: Sequence[Pair]
    retriever: ModelFiles | None

    @classmethod
    def from_options(cls, model: StrPath, options: ServeOptions) -> "Service":
        settings = options.server
        access_policy = AccessPolicy.from_host(settings.host, settings.api_key_variable)
        engine_settings = EngineSettings(**options.engine.model_dump())
        generators = {str(model): (generator := GeneratorSpec.from_model(model, engine_settings))}
        if settings.base:
            base = GeneratorSpec.from_model(settings.base, engine_settings)
            if base.files == generator.files:
                raise VocabRayError("--base and --model are the same model.")
            generators[settings.base] = replace(base, name=base.name + "-base" * (base.name == generator.name))
        if settings.role == "judge":  # it builds no prompt from the task
            task_name, task = "", load_task(options.task.task or DEFAULT_TASK)
        else:
            task_name, task = select_task(options.task.task, generator.files)
            validate_prompt_format(task, options.engine.chat, generator.files)
        demonstration_pool: Sequence[Pair] = []
        if settings.demonstrations:
            demonstration_pool = spool_pairs(settings.demonstrations, options.pairs, [*task.columns, "summary"])
        retriever = find_retriever(options.prompt.retriever or task.retriever) if demonstration_pool else None
        for each in generators.values():
            each.load_prompt_encoder()  # fail before Ray starts
        return cls(settings, access_policy, generators, task_name, task, options.prompt, demonstration_pool, retriever)

    def build_application(self, executor: Executor) -> Any:
        from vocab_ray.cluster.serve import ReplicaConfig, build_serve_application

        generators = {alias: allocate_replicas(each, executor)[0] for alias, each in self.generators.items()}
        generator, cluster = next(iter(generators.values())), executor.cluster
        gpus_per_replica, min_replicas = generator.settings.gpus_per_replica or 0, generator.settings.replicas or 1
        max_replicas = max(self.settings.max_replicas or min_replicas, min_replicas)
        worker_count = min_replicas * len(generators)
        cluster.validate_resources("Serving", worker_count=worker_count, gpus_per_worker=gpus_per_replica)
        for each in generators.values():
            if each.files and not each.files.is_from_hub:
                cluster.validate_shared_path(each.files.directory)
        cpus_per_replica = 1 if gpus_per_replica else cluster.get_cpus_per_worker(max_replicas * len(generators))
        if not gpus_per_replica:  # Ray is now running, and its CPU count applies a container's quota
            cluster.validate_resources("Serving", worker_count=worker_count, gpus_per_worker=0)
        replica_config = ReplicaConfig(
            min_replicas,
            max_replicas,
            generator.get_batch_size(),
            self.settings.max_waiting,
            cpus_per_replica,
            gpus_per_replica,
        )
        texts = map_records(get_retrieval_text, self.demonstration_pool)
        vectors = np.vstack([*embed_in_batches(self.retriever, texts, executor)]) if self.retriever else None
        engine_loaders = [each.load_local_engine for each in generators.values()]
        build_asgi_app = partial(replace(self, generators=generators).build_asgi_app, vectors)
        return build_serve_application(engine_loaders, build_asgi_app, replica_config)

    def build_asgi_app(self, vectors: np.ndarray | None, replica_pools: Sequence[ReplicaPool]) -> Any:
        models, counters = [], GenerationCounters()
        for (alias, generator), replicas in zip(self.generators.items(), replica_pools, strict=True):
            prompt_encoder = generator.load_prompt_encoder()
            assert prompt_encoder
            concurrency = min(generator.get_batch_size(), self.settings.max_waiting)
            models.append(ServedModel(generator.name, alias, prompt_encoder, replicas, counters, concurrency))
        if self.settings.role == "judge":
            return build_app(models, JudgeHandler(models[0]), self.access_policy)
        from vocab_ray.model.encoder import Encoder

        # The GPUs are reserved for the model's replicas.
        embed = Encoder(self.retriever, device="cpu").embed_texts if self.retriever else None
        demonstrations = (
            DemonstrationIndex(self.demonstration_pool, embed, vectors) if self.demonstration_pool else None
        )
        max_characters = self.prompt_settings.max_characters
        summarizer = SummarizeHandler(models, self.task_name, self.task, max_characters, demonstrations)
        return build_app(models, summarizer, self.access_policy)
