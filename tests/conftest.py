"""Real but tiny: tokenizers trained here in each family's own style, and models with a few thousand weights."""

import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, settings

from tests.support.tiny_models import FAMILIES, build_encoder, build_model, build_t5, build_tokenizer
from vocab_ray.cluster.connection import Cluster
from vocab_ray.commands.demo import load_phenotypes

settings.register_profile("quick", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("quick")

FOREIGN = ["Пациент поступил с лихорадкой и кашлем.", "患者は発熱と咳を訴えた。", "Elle a été opérée à Paris, déjà."]

SLOW_TEST_FILES = [
    "integration/test_cluster.py",
    "cluster/test_workers.py",
    "cli/test_main.py",
    "serving/test_serving.py",
    "integration/test_docs.py",
    "experiments/test_runner.py",
    "experiments/test_sweep.py",
    "model/test_real_models.py",
    "pipeline/test_adapt.py",
    "integration/test_encoder_decoder.py",
    "model/test_architectures.py",
]


def pytest_collection_modifyitems(items):
    """Run SLOW_TEST_FILES first: xdist assigns whole files in this order, and a late long one leaves workers idle."""
    ranks = {Path(__file__).parent / name: rank for rank, name in enumerate(SLOW_TEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path, len(ranks)))


@pytest.fixture(scope="session")
def documents():
    """Real clinical definitions, with doses, line ends and other scripts mixed in."""
    rng = random.Random(0)
    definitions = [f"{name}: {definition}" for name, definition in load_phenotypes()[:3000]]
    return [
        f"{' '.join(definitions[start : start + 3])}\nGive {rng.randrange(500)} mg daily. {rng.choice(FOREIGN)}"
        for start in range(0, len(definitions), 3)
    ]


@pytest.fixture(scope="session")
def corpus(documents, tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "corpus.parquet"
    pq.write_table(pa.table({"text": documents}), path)
    return path


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    directories = {}
    for family in FAMILIES:
        directories[family] = tmp_path_factory.mktemp(family)
        build_model(family, build_tokenizer(family, directories[family]), directories[family])
    return directories


@pytest.fixture(scope="session")
def t5s(tmp_path_factory):
    directories = {name: tmp_path_factory.mktemp(name) for name in ("t5", "mt5")}
    for name, directory in directories.items():
        build_t5(directory, is_tied=name == "t5")
    return directories


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    build_encoder(directory := tmp_path_factory.mktemp("encoder"))
    return directory


@pytest.fixture(scope="session")
def pairs():
    """Real clinical definitions, each summed up by its term."""
    terms = [(name, text) for name, text in load_phenotypes()[3000:6000:20] if 40 < len(text) < 160][:60]
    return [{"id": f"p{index}", "source": text, "summary": name} for index, (name, text) in enumerate(terms)]


@pytest.fixture(scope="session")
def task(tmp_path_factory):
    """Short enough for the tiny models' context."""
    path = tmp_path_factory.mktemp("task") / "naming.yaml"
    path.write_text('instruction: Name it.\ntemplate: "Text: {source}\\nName:"\nmax_characters: 30\n')
    return path


@pytest.fixture
def write_table(tmp_path):
    def write(rows, name="pairs.jsonl"):
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
        return tmp_path / name

    return write


@pytest.fixture(scope="module")
def shared_ray():
    """One private Ray for a module's tests; `adapt` uses a Ray that is already running."""
    with Cluster("local") as cluster:
        cluster.connect()
        yield cluster


@pytest.fixture
def write_corpus(tmp_path):
    def write(texts, name="corpus.jsonl", **columns):
        rows = [{"text": text, **{key: values[i] for key, values in columns.items()}} for i, text in enumerate(texts)]
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
        return tmp_path / name

    return write
