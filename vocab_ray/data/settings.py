import io
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from vocab_ray.settings import Settings


def _validate_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding=name)
    except LookupError:
        raise ValueError("no such text encoding") from None
    return name


Encoding = Annotated[str, AfterValidator(_validate_encoding)]


class CorpusSettings(Settings):
    """Reading the corpus"""

    text_column: str = Field("text", description="column or JSON key that holds each document")
    group_column: str | None = Field(
        None,
        description="column of patient or case ids; a group counts as one document and is held out whole "
        "(default: inferred from columns and directories; '' for none)",
    )
    text_unit: Literal["file", "passage", "line"] | None = Field(
        None, description="what a document is in plain text (default: a file, or 32 kB if there is only one file)"
    )
    encoding: Encoding | None = Field(
        None, description="encoding of all text, CSV and JSON files (default: detected for each file)"
    )
    dataset_config: str | None = Field(None, description="configuration, when the corpus is a `datasets` name")
    dataset_split: str = Field(
        "train", pattern=r"^[\w.+-]+$", description="split, when the corpus is a `datasets` name or a saved one"
    )


class EncodingSettings(Settings):
    """Reading files"""

    encoding: Encoding | None = Field(
        None, description="encoding of all CSV and JSON files (default: detected for each file)"
    )


class PairSettings(EncodingSettings):
    """Reading pairs and predictions"""

    source_column: str = Field("source", description="column that holds each document")
    summary_column: str = Field("summary", description="column that holds its reference summary")
    prediction_column: str = Field("prediction", description="column that holds a model's summary")
    query_column: str = Field("query", description="column that holds the question, if the task has one")
    id_column: str = Field("id", description="column of ids (without one, rows are numbered from 1)")
    group_column: str | None = Field(
        None, description="column of patient or case ids; a group is never split (default: inferred; '' for none)"
    )


class TermSettings(EncodingSettings):
    """Reading terms"""

    term_column: str = Field("term", description="column that holds each term")
    definition_column: str = Field("definition", description="column that holds its definition")
    id_column: str = Field("id", description="column of concept ids, if there is one; a concept keeps its first term")
