"""Unicode scripts of texts."""

import unicodedata

import regex

UNSPACED_LETTER = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]")
_SCRIPT_ALIASES = {"CJK": "Han", "IDEOGRAPHIC": "Han", "KATAKANA-HIRAGANA": "Katakana"}
_QUALIFIERS = ("FULLWIDTH", "HALFWIDTH")


def detect_script(text: str | None) -> str:
    if text is None:
        return "Partial character"
    letters = [letter for letter in text if unicodedata.category(letter)[0] in "LM"]
    if not letters:
        return "No letters"
    # A letter's Unicode name starts with its script. Latin letters mix with all others, so the highest one decides.
    word = next(word for word in unicodedata.name(max(letters), "OTHER").split() if word not in _QUALIFIERS)
    return _SCRIPT_ALIASES.get(word, word.title())


def compile_script_pattern(script: str | None) -> regex.Pattern[str]:
    """Compile a pattern that matches a letter of `script`, or any letter if it is None."""
    names = ("Han", "Hiragana", "Katakana") if str(script).lower() == "japanese" else (script,)
    return regex.compile("|".join(rf"\p{{Script={name}}}" for name in names) if script else r"\p{L}")
