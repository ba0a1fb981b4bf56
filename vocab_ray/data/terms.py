"""Terms with their definitions, from a table, WordNet's database, an OBO ontology or UMLS files."""

import re
from collections.abc import Iterator
from pathlib import Path

import fsspec

from vocab_ray.data.columns import OptionalColumn
from vocab_ray.data.grouping import normalize_group
from vocab_ray.data.pairs import parse_text_cell
from vocab_ray.data.settings import TermSettings
from vocab_ray.data.sources import SourceFile, find_tables, get_format_suffix, redact_uri
from vocab_ray.data.tables import read_rows
from vocab_ray.errors import VocabRayError
from vocab_ray.progress import log_progress
from vocab_ray.storage.files import SourceNames, normalize_names, translate_read_errors

Term = tuple[str, str]  # with its definition
_Entry = tuple[str, str, str]  # a concept's id, which may be empty, then a term and a definition
_WORDNET_FILES = [f"data.{kind}" for kind in ("noun", "verb", "adj", "adv")]
_UMLS_FILES = ("MRCONSO.RRF", "MRDEF.RRF")


def read_terms(names: SourceNames, settings: TermSettings) -> list[Term]:
    """Return the first term of each concept, in file order and without duplicate terms."""
    terms: dict[str, str] = {}
    concepts: set[tuple[str, str | None]] = set()
    row_count = 0
    for name in normalize_names(names):
        with translate_read_errors(redact_uri(name), settings.encoding):
            for concept, term, definition in _read_entries(name, settings):
                row_count += 1
                if term and definition and term not in terms and (name, concept) not in concepts:
                    terms[term] = definition
                    concepts.add((name, concept or None))
    if len(terms) < 2:
        source_names = ", ".join(map(redact_uri, normalize_names(names)))
        raise VocabRayError(f"{source_names}: fewer than two terms have definitions.")
    log_progress(
        f"Read {len(terms):,} terms"
        + f"; {row_count - len(terms):,} more were repeats or incomplete" * (row_count > len(terms))
    )
    return list(terms.items())


def _read_entries(name: str, settings: TermSettings) -> Iterator[_Entry]:
    path = Path(name)
    if get_format_suffix(name) == ".obo":
        return read_obo_entries(name, settings.encoding)
    if path.name in _UMLS_FILES or any((path / file).exists() for file in _UMLS_FILES):
        return _read_umls_entries(path if path.is_dir() else path.parent, settings.encoding)
    if files := [path] * (path.name in _WORDNET_FILES) or [f for n in _WORDNET_FILES if (f := path / n).exists()]:
        return (entry for file in files for entry in _read_wordnet_entries(file, settings.encoding))
    return _read_table_entries(name, settings)


def _read_lines(path: str | Path, encoding: str | None) -> Iterator[str]:
    with SourceFile(*fsspec.url_to_fs(str(path))).open_text(encoding) as text:
        yield from text


def _read_table_entries(name: str, settings: TermSettings) -> Iterator[_Entry]:
    columns = [OptionalColumn(settings.id_column), settings.term_column, settings.definition_column]
    for file in find_tables(name, "table of terms"):
        if file.format == "text":
            raise VocabRayError(
                f"{file.name} is plain text; give a table, an .obo file, or a WordNet or UMLS directory."
            )
        for number, (concept, *cells) in read_rows(file, columns, settings.encoding):
            term, definition = (parse_text_cell(cell, f"{file.name}, row {number},") for cell in cells)
            yield normalize_group(concept) and f"{file.name} {normalize_group(concept)}", term, definition


def read_obo_entries(
    path: str | Path, encoding: str | None = "utf-8", *, with_comments: bool = False
) -> Iterator[_Entry]:
    def unescape(text: str) -> str:
        return re.sub(r"\\(.)", lambda match: " " if match[1] in "ntW" else match[1], text).strip()

    for stanza in re.split(r"^(?=\[\w+\]\s*$)", "".join(_read_lines(path, encoding)), flags=re.MULTILINE):
        fields = dict(re.findall(r"^(id|name|def|comment|is_obsolete): *(.*)", stanza, re.MULTILINE))
        quoted = re.match(r'"((?:[^"\\]|\\.)*)"', fields.get("def", ""))
        if stanza.startswith("[Term]") and quoted and not fields.get("is_obsolete", "").startswith("true"):
            name = re.sub(r" (\{\w+=.*\}|! .*)$", "", fields.get("name", ""))
            yield (
                fields.get("id", ""),
                unescape(name),
                unescape(f"{quoted[1]} {fields.get('comment', '') * with_comments}"),
            )


def _read_wordnet_entries(path: Path, encoding: str | None) -> Iterator[_Entry]:
    """Yield each synset's first word, and its gloss without the examples."""
    for line in _read_lines(path, encoding):
        if line[:1].isdigit():  # the licence comes first, indented
            head, _, gloss = line.partition("|")
            word = re.sub(r"\((a|p|ip)\)$", "", head.split()[4]).replace("_", " ")
            yield "", word, re.split(r'[;:,]? +"', gloss.strip())[0].strip("; ")


def _read_umls_entries(directory: Path, encoding: str | None) -> Iterator[_Entry]:
    """Return the English entries. A definition has the language of the atom that it is attached to."""
    if missing_files := [name for name in _UMLS_FILES if not (directory / name).exists()]:
        raise VocabRayError(f"{directory} lacks {missing_files[0]}; UMLS needs both {' and '.join(_UMLS_FILES)}.")
    atoms, definitions = (
        (line.split("|") for line in _read_lines(directory / name, encoding) if "|" in line) for name in _UMLS_FILES
    )
    defined = [(fields[0], fields[1], fields[5]) for fields in definitions]
    concepts, defined_atoms = {concept for concept, _, _ in defined}, {atom for _, atom, _ in defined}
    english_atoms: set[str] = set()
    names: dict[str, tuple[tuple[bool, ...], str]] = {}
    for concept, language, status, _, form, _, is_preferred, atom, *rest in atoms:
        if language == "ENG" and concept in concepts:
            english_atoms |= {atom} & defined_atoms
            rank = (status != "P", form != "PF", is_preferred != "Y")
            if concept not in names or rank < names[concept][0]:
                names[concept] = (rank, rest[6].strip())
    return ((concept, names[concept][1], text.strip()) for concept, atom, text in defined if atom in english_atoms)
