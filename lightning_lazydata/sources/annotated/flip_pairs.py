"""Finds the left and right keypoints among their names."""

import re
from collections.abc import Iterator, Sequence

from lightning_lazydata.errors import ConfigError, some

# A side as one letter, as in `l_eye`, `LEye`, `leye` and `eye.l`.
_LETTER = re.compile(r"L|(?<![A-Za-z])l|l(?![a-z])")
_WORD = re.compile(r"(?<![a-z])(?i:left|right)|Left|Right")


def pairs_by_name(names: Sequence[str], place: object) -> list[tuple[int, int]]:
    """The positions of each two names that differ only in their side."""
    free = {name.lower(): position for position, name in enumerate(names)}
    pairs = []
    for name in names:
        other = next((other for other in _mirrored(name) if other in free and other != name.lower()), None)
        if other and name.lower() in free:
            first, second = sorted((free.pop(name.lower()), free.pop(other)))
            pairs.append((first, second))
    if pairs and (single := [repr(name) for name in names if name.lower() in free and _WORD.search(name)]):
        raise ConfigError(
            f"{place}: the keypoint {some(single)} has no partner on the other side. Give the pairs as "
            f"data.flip_pairs; those of the others are {sorted(map(list, pairs))}."
        )
    return sorted(pairs)


def _mirrored(name: str) -> Iterator[str]:
    """What the keypoint on the other side may be called, in lower case."""
    yield re.sub("left|right", lambda side: "right" if side[0] == "left" else "left", name.lower())
    for letter in _LETTER.finditer(name):
        yield f"{name[: letter.start()]}r{name[letter.end() :]}".lower()
