"""Paths and URLs as text."""

import itertools
import os
import re
from collections.abc import Iterable, Sequence

type PathLike = str | os.PathLike[str]
type Paths = PathLike | Iterable[PathLike]

_LITTER = {"__MACOSX", "_SUCCESS", "_temporary", "_delta_log", "Thumbs.db", "desktop.ini", "__pycache__"}
_ABOUT_THE_DATA = re.compile(
    r"(README|LICEN[CS]E|NOTICE|CITATION|CHANGELOG)(\.(md|txt|rst|cff))?|(?i:readme)\.(md|txt)"
    r"|(dataset_infos?|dataset_dict|features)\.json|_(common_)?metadata|_(committed|started)_.*"
)
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_MOST_NAMES = 10**7


def is_url(path: str) -> bool:
    return "://" in path


def is_litter(name: str) -> bool:
    """Whether a file or folder is one that tools leave behind."""
    return name.startswith(".") or name in _LITTER


def describes_data(path: str) -> bool:
    return bool(_ABOUT_THE_DATA.fullmatch(path.rpartition("/")[2]))


def normal(path: PathLike) -> str:
    """A URL, or an absolute path."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"A path must be a string or a Path, not {path!r:.80}.")
    text = str(path) if is_url(str(path)) else os.fspath(path)
    text = text.removeprefix("file://")
    return text if is_url(text) else os.path.join(os.getcwd(), os.path.expanduser(text))


def shown(path: str) -> str:
    """A path for messages, without the password or signature of any URL in it."""
    if not is_url(path):
        return path
    path = re.sub(r"://(?<!hf://)[^/]*@", "://", path)
    return re.sub(r"(https?://[^?]*)\?.*?(?=::|$)", r"\1", path)


def expand_ranges(path: str) -> list[str]:
    """The names that a path with ranges stands for: `a-{08..10}` gives `a-08`, `a-09` and `a-10`."""
    pieces, choices, count = _RANGE.split(path), [], 1
    for first, last, after in zip(pieces[1::3], pieces[2::3], pieces[3::3]):
        numbers = range(int(first), int(last) + 1)
        if not 0 < (count := count * len(numbers)) <= _MOST_NAMES:
            raise ValueError(f"The range {{{first}..{last}}} must rise, and name at most {_MOST_NAMES} files.")
        choices.append([f"{number:0{len(first)}}{after}" for number in numbers])
    return [pieces[0] + "".join(chosen) for chosen in itertools.product(*choices)]


def common_folder(paths: Sequence[str]) -> str:
    """The deepest folder above all of `paths`, with its closing slash. `os.path.commonpath` would mangle URLs."""
    first, last = (end(paths, default="").split("/")[:-1] for end in (min, max))
    return "".join(f"{name}/" for name, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, last)))


def numeric_order(paths: Sequence[str]) -> list[int] | None:
    """Where sorted `paths` differ only in numbers, and text order is not numeric order, the latter."""
    if len(set(map(len, paths))) == 1:
        return None
    pieces = [re.split(r"(\d+)", path) for path in paths]
    if any(each[::2] != pieces[0][::2] for each in pieces):
        return None
    order = sorted(range(len(paths)), key=lambda index: list(map(int, pieces[index][1::2])))
    return None if order == sorted(order) else order
