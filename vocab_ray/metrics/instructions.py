"""A smoke test of instruction following, on prompts whose replies a regular expression can check.

It detects catastrophic forgetting; it does not rank models.
"""

import re
from collections.abc import Sequence

_CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Spain": "Madrid", "Egypt": "Cairo", "Peru": "Lima"}
_OPPOSITES = {"hot": "cold", "big": "small|little", "fast": "slow", "early": "late", "heavy": "light", "wet": "dry"}
_WORDS = ("garden", "bicycle", "winter", "coffee", "library", "ocean")
_CATEGORIES = ("fruits", "colours", "animals", "sports", "planets", "countries")

# Each prompt, with a pattern that a correct reply matches.
INSTRUCTION_CASES: list[tuple[str, str]] = [
    *((f"Which city is the capital of {name}? Answer in one sentence.", city) for name, city in _CAPITALS.items()),
    *((f'Give the opposite of "{word}" and nothing else.', opposite) for word, opposite in _OPPOSITES.items()),
    *((f'Write one short sentence that contains the word "{word}".', word) for word in _WORDS),
    *((f"Name three {category} in a numbered list.", r"1\..*\n.*2\..*\n.*3\.") for category in _CATEGORIES),
    *((f"Ask me one short question about the {word}.", r"\?") for word in _WORDS),
]
MAX_REPLY_TOKENS = 96


def match_instruction_replies(replies: Sequence[str]) -> list[bool]:
    """Return whether each reply follows its instruction."""
    cases = zip(INSTRUCTION_CASES, replies, strict=True)
    return [bool(re.search(pattern, reply, re.IGNORECASE | re.DOTALL)) for (_, pattern), reply in cases]
