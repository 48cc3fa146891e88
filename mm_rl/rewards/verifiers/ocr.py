"""Edit distance for transcriptions."""

import unicodedata

from mm_rl.rewards.extraction import answer_text, only_thinks, reply
from mm_rl.rewards.verifier import RewardInput, VerifierResult, references


def edit_similarity(sample: RewardInput) -> VerifierResult:
    given = _normalize(reply(answer_text(sample)))
    wanted = [_normalize(text) for text in references(sample.answer, allow_empty=True)]
    if only_thinks(sample):
        return VerifierResult.of(False)
    score = max(1 - edit_distance(given, text) / max(len(given), len(text), 1) for text in wanted)
    return VerifierResult(score, given in wanted)


def edit_distance(a: str, b: str) -> int:
    """Levenshtein distance by Myers' bit vectors: a page takes milliseconds, where the table takes seconds."""
    if len(a) > len(b):
        a, b = b, a
    if not a:
        return len(b)
    places: dict[str, int] = {}
    for index, character in enumerate(a):
        places[character] = places.get(character, 0) | 1 << index
    # Bit i says whether the table's column rises or falls by one from row i to row i + 1.
    mask = (1 << len(a)) - 1
    rises, falls = mask, 0
    for character in b:
        same = places.get(character, 0) | falls
        diagonal = (((same & rises) + rises) ^ rises) | same
        row_rises = (falls | ~(diagonal | rises)) << 1 | 1
        row_falls = (rises & diagonal) << 1
        rises = (row_falls | ~(diagonal | row_rises)) & mask
        falls = row_rises & diagonal & mask
    return len(b) + rises.bit_count() - falls.bit_count()


def _normalize(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())
