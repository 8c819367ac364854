"""Which of a folder's files are media, and which subfolders splits or classes. Only names are looked at."""

from collections.abc import Collection, Iterable, Mapping

from asyncdata.errors import FormatError, brief
from asyncdata.sources.dataset.splits import choose, split_words

USUAL = ("train", "validation", "test")
KINDS = {
    **dict.fromkeys("jpg jpeg jfif png webp avif bmp gif tif tiff ppm pgm pbm heic jxl jp2".split(), "image"),  # noqa: SIM905
    **dict.fromkeys(("wav", "flac", "mp3", "ogg", "oga", "opus", "aif", "aiff", "au", "m4a"), "audio"),
    **dict.fromkeys(("mp4", "m4v", "mkv", "webm", "avi", "mov", "mpg", "mpeg", "ogv"), "video"),
}
"""The field for the files of each extension."""


def kind_of(name: str) -> str | None:
    return KINDS.get(name.rpartition(".")[2].lower())


def split_word(name: str) -> str | None:
    """The one split that the name of a file or folder speaks of."""
    return min(found) if len(found := split_words(name)) == 1 else None


def class_or_split(place: str, folder: str) -> FormatError:
    return FormatError(
        f"In {place}, the folder {brief(folder)} may be a class or a split. If it is a class, pass "
        'split="all". If it is a split, name that folder instead, also with split="all".'
    )


class Tree:
    """The splits of the files `names`, which lie in `folders`. A folder's path is "" or ends in a slash.

    Attributes:
        level: How many folders lie above those of the splits, if splits have folders.
        lone: The only split's folder, if those beside it have other names, and so all may be classes.
    """

    def __init__(self, folders: Collection[str], names: Iterable[str], has_splits: bool = True) -> None:
        self.level: int | None = None
        self._folders, self._doubtful, self.lone = folders, "", ""
        paths = [folder.split("/")[:-1] for folder in folders]
        depth = max(map(len, paths), default=0)
        for level in range(depth if has_splits else 0):
            found = {path[level] for path in paths if len(path) > level}
            if not (worded := sorted(filter(split_word, found))):
                continue
            flat = all(len(path) == level + 1 for path in paths if path[level:] and split_word(path[level]))
            one_split = len(set(map(split_word, worded))) == 1 < len(found)
            few_others = len(found) <= len(worded) * (2 if flat else 3)
            few_above = 2 * sum(len(path) <= level for path in paths) <= len(paths)
            if few_others and few_above and not (flat and one_split):
                self.level, self.lone = level, worded[0] if one_split and len(worded) < len(found) else ""
                break
            self._doubtful = self._doubtful or worded[0]
        by_files = has_splits and self.level is None and not self._doubtful
        self._named = _splits_of_files(names) if by_files else set()

    @property
    def has_splits(self) -> bool:
        return self.level is not None or bool(self._named)

    def choose(self, place: str, named: str | None) -> str:
        """A split, or the name of one of its folders."""
        if named is not None and self._doubtful and self.level is None:
            raise class_or_split(place, self._doubtful)
        if named is not None and named in map(self._split_folder, self._folders):
            return named
        splits = self._named or set(filter(None, map(self.split_of, self._folders)))
        return choose(place, "split", named, sorted(splits))

    def holds(self, split: str, name: str) -> bool:
        return split in (self.split_of(name), self._split_folder(name))

    def split_of(self, name: str) -> str | None:
        """That of a file or folder. None if it lies above the splits."""
        if self.level is None:
            return split_word(name.rpartition("/")[2]) if self._named else "train"
        folder = self._split_folder(name)
        return folder and (split_word(folder) or folder)

    def _split_folder(self, name: str) -> str | None:
        if self.level is None or len(parts := name.split("/", self.level + 1)) <= self.level + 1:
            return None
        return parts[self.level]

    def class_folders(self, split: str) -> tuple[dict[str, set[str]], set[str]]:
        """The paths below the splits' own folders: for each usual split, and for this one.

        Any other folder may be one of pictures for a README, which must not move the numbers.
        """
        if self.level is None:
            return {"train": set(self._folders)}, set(self._folders)
        usual: dict[str, set[str]] = {}
        own = set[str]()
        for folder in self._folders:
            below = folder.split("/", self.level + 1)[-1]
            if (name := self.split_of(folder)) in USUAL:
                usual.setdefault(str(name), set()).add(below)
            if self.holds(split, folder):
                own.add(below)
        return usual, own


def classes_of(splits: Mapping[str, set[str]], own: set[str]) -> tuple[list[str], str | None]:
    """The classes of all splits, or none if the folders `own` give no labels. Then any doubt about that."""
    if len(depths := _depths(own)) > 1:
        one, other, *_ = (brief(folder or "./") for folder in depths.values())
        return [], f"have no labels, as they lie at several depths, such as in {one} and {other}."
    labelled = [
        set(map(last_name, folders)) - {""} for folders in splits.values() if len(_depths(folders)) == 1
    ]
    classes, mine = set[str]().union(*labelled), set(map(last_name, own)) - {""}
    if len(classes) < 2 or not mine:
        return [], None
    if unknown := mine - classes:
        return [], f"have no labels, as the other splits have no class {brief(min(unknown))}."
    if len(mine) == 1 == sum(mine <= each for each in labelled) and len(classes) > 2:  # As in "test/images".
        return [], f"have no labels, as the other splits have no class {brief(min(mine))}."
    return sorted(classes), None


def last_name(folder: str) -> str:
    return folder[:-1].rpartition("/")[2]


def _depths(folders: set[str]) -> dict[int, str]:
    return {folder.count("/"): folder for folder in sorted(folders)}


def _splits_of_files(names: Iterable[str]) -> set[str]:
    """Files' names count only if each has a split, and not all the same."""
    found = set[str]()
    for name in names:
        if not (split := split_word(name.rpartition("/")[2])):
            return set()
        found.add(split)
    return found if len(found) > 1 else set()
