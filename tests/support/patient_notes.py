"""A seeded generator of notes with random patient identifiers, and a detector of tokens that derive from them."""

# ruff: noqa: SIM905

import random
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_ONSETS, _VOWELS = "b br d f g h j k kr l m n p r s sh t v w z".split(), "a e i o u ai ou é ü".split()
_CODAS = "k l n r s th ck nd ski tz v".split()
_FIRST_NAMES = "Ann James Maria Wei Fatima John Priya José Olga Kwame Sarah Ahmed Yuki Liam Chloé Ian Eve Omar".split()
_LAST_NAMES = "Smith Nguyen García Patel Müller Kim Ng Johnson Okafor Rossi Lee Kowalski Haddad Jones Wu Singh".split()
_DICTIONARY_NAMES = "White Brown Young Long Short Rose Mark Will May Hand Small Green Ward Day Low Black Head".split()
_MONTHS = "January February March April May June July August September October November December".split()
_KANJI = "山田佐藤鈴木高橋渡辺伊中村小林加吉松本井上清水森池阿部石川岡長谷太郎花子健一美咲翔恵直樹由紀"

# Each style has a header and sentences that are inserted between those of the body.
_MENTIONS = ["Mr {last} denies pain.", "{first} feels better.", "Discussed with {first} {last}.", "{last} has gout."]
STYLES = {
    "labelled": ("Name: {first} {last} | DOB: {month} {day}, {year} | Tel: {phone} | Chart {record}\n", _MENTIONS),
    "uppercase": ("{LAST}, {FIRST}   {record}   {day}-{MONTH}-{year}\n{STREET} ROAD, {CITY}\n",
                  ["{LAST} slept.", "Saw {FIRST}."]),
    "last_first": ("{last}, {first} ({record}) b. {day} {month} {year}; ", ["Called {last} on {phone}."]),
    "sentence_start": ("{first} came in.\n", ["{last} reports fatigue.", "\n{first} agrees.", "{last} was examined."]),
    "email": ("from: {user}@{domain}.org\nlogin {login} at {time}\n", ["Write to {user}@{domain}.org with results."]),
    "letter": ("{first} {last}\n{street} Street\n{city}\nDear Dr. {doctor},\n", ["In {city}.", "Dr {doctor} agrees."]),
    "mixed_case": ("Pt {first} {last} #{record}\n", [*_MENTIONS, "spoke to {lower_last} today.", "{lower_first} ate."]),
    "dictionary_names": ("Patient {first} {last}, born {day} {month} {year}\n", _MENTIONS),
    "lowercase_header": ("name: {first} {last}, dob {day} {month} {year}, {street} road, {city}\n", []),
    "lowercase_prose": ("name: {first} {last}, dob {day} {month} {year}, {street} road, {city}\n", _MENTIONS),
    "japanese_header": ("患者：{last}{first}、{year}年{day}日生、番号{record}。\n", []),
    "japanese_honorific": ("患者：{last}{first}、番号{record}。\n", ["{last}さんは発熱した。", "{last}様に説明した。"]),
    "japanese_unlabelled": ("{last}{first}、番号{record}。\n", ["{last}は発熱した。", "{last}{first}に説明した。"]),
    "japanese_prose": ("患者：{last}{first}、番号{record}。\n", ["{last}は発熱した。", "{last}{first}に説明した。"]),
}  # fmt: skip


@dataclass(frozen=True)
class Note:
    patient_index: int
    text: str
    redacted_text: str  # with NUL for each identifier


def _make_word(rng: random.Random) -> str:
    syllables = (rng.choice(_ONSETS) + rng.choice(_VOWELS) for _ in range(rng.randint(2, 3)))
    return ("".join(syllables) + rng.choice(_CODAS)).title()


def _make_name(rng: random.Random, style: str) -> tuple[str, str]:
    if style.startswith("japanese"):
        return "".join(rng.sample(_KANJI, 2)), "".join(rng.sample(_KANJI, 2))
    if style == "dictionary_names":
        return rng.choice(_DICTIONARY_NAMES), rng.choice(_DICTIONARY_NAMES)
    prefix = rng.choice(["", "", "", "O'", "Mc", "van der ", "de ", "al-", "d\u2019", _make_word(rng) + "-"])
    last_name = rng.choice([prefix + _make_word(rng), prefix + _make_word(rng), rng.choice(_LAST_NAMES)])
    return rng.choice([_make_word(rng), rng.choice(_FIRST_NAMES)]), last_name


def _make_identifiers(rng: random.Random, style: str, doctors: Sequence[str]) -> dict[str, str]:
    first, last = _make_name(rng, style)
    ascii_first, ascii_last = (
        "".join(filter(str.isalpha, unicodedata.normalize("NFKD", name.lower()))) for name in (first, last)
    )
    fields = {
        "first": first,
        "last": last,
        "doctor": rng.choice(doctors),
        "record": "".join(rng.choices("ABCDEFGHKXZ", k=3)) + rng.choice(["", "-"]) + str(rng.randrange(10**5, 10**8)),
        "day": str(rng.randint(1, 28)),
        "month": rng.choice(_MONTHS),
        "year": str(rng.randint(1930, 2010)),
        "phone": f"({rng.randrange(200, 999)}) 555-{rng.randrange(10_000):04d}",
        "street": f"{rng.randint(1, 999)} {_make_word(rng)}",
        "city": _make_word(rng),
        "user": f"{ascii_first}{rng.choice('._')}{ascii_last}",
        "login": f"{ascii_first[0]}{ascii_last}{rng.randrange(99)}",
        "domain": _make_word(rng).lower(),
    }
    uppercase = {name.upper(): value.upper() for name, value in fields.items()}
    return fields | uppercase | {"lower_first": first.lower(), "lower_last": last.lower()}


def generate_notes(bodies: Sequence[str], style: str, patient_count: int, notes_per_patient: int) -> list[Note]:
    """Return notes in one of `STYLES`. Each uses the next entry of `bodies`."""
    rng, notes = random.Random(style), []
    header, mentions = STYLES[style]
    separator = "。" if style.startswith("japanese") else ". "
    doctors = [_make_word(rng) for _ in range(3)]
    for patient_index in range(patient_count):
        identifiers = _make_identifiers(rng, style, doctors)
        for _ in range(notes_per_patient):
            body = bodies[len(notes) % len(bodies)].replace("{", "(").replace("}", ")")
            parts = [sentence + separator for sentence in body.split(separator)]
            for mention in rng.sample(mentions, min(2, len(mentions))):
                parts.insert(rng.randint(0, len(parts)), mention + separator[1:])
            template, time = header + "".join(parts), f"{rng.randrange(24)}:{rng.randrange(60):02d}"
            texts = [template.format(**fields, time=time) for fields in (identifiers, dict.fromkeys(identifiers, "\0"))]
            notes.append(Note(patient_index, *(text.lower() if "lowercase" in style else text for text in texts)))
    return notes


def find_leaks(tokens: Iterable[str], notes: Sequence[Note]) -> list[str]:
    """Return the tokens that occur in `notes` only where they overlap an identifier, by however few characters."""
    redacted_text, text = " ".join(note.redacted_text for note in notes), " ".join(note.text for note in notes)
    return [token for token in tokens if token not in redacted_text and token in text]
