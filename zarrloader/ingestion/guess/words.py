"""What the names of variables and folders suggest."""

import re
from collections.abc import Collection, Iterable

from zarrloader.ingestion.patterns import SPLIT_NAMES, SPLIT_WORD, outline
from zarrloader.text import EVALUATION_NAMES

#: "1" is the second array of an .npy file.
_LABEL = re.compile(r"(.*[_./])?(y|labels?|lbls?|targets?|class|gnd|1)([_./].*)?", re.IGNORECASE)
_ABOUT_FEATURES = re.compile(
    r".*(feature_?names?|columns|channels?|genes?|wavelengths?|mean|std|sigma|scale|classes|class_?names?)"
    r"|[txyz][-_]coord(inate)?s?",
    re.IGNORECASE,
)
_ABOUT_LABELS = re.compile(r"(.*[_./])?(n|num|nb)_.*|.*(names?|maps?|count|weights?|dict|list)", re.IGNORECASE)

_INPUTS = "x image img input data feature feat signal source src noisy lr volume scan frame obs observation state rgb"
_TARGETS = (
    "y label lbl mask target tgt gt seg segmentation annotation annot trimap output truth groundtruth clean hr depth "
    "action semantic instance panoptic"
)
#: Words of those that name classes just as well, as in the folders clean and noisy.
_ALSO_CLASSES = frozenset({"noisy", "clean", "source", "target", "signal", "lr", "hr", "mask", "x", "y"})
#: Kinds of picture that are taken of the same subject.
_MODALITIES = "ct cbct mr mri pet t ce flair dwi adc sar nir ir optical thermal"
_PICTURES = "image img mask seg segmentation slice frame scan volume rgb depth patch tile lr hr"
_BATCHES = "part shard batch chunk block episode ep demo traj trajectory rollout run session fold"
_SAMPLES = "id sample example item trial"
_EDGES = frozenset({"edge_index", "edge_attr", "edge_feat", "senders", "receivers", "adj", "adjacency"})
#: Folders and names that say what their files are, or that they have no class.
_NO_CLASSES = (
    "image img picture photo jpeg jpg png jpegimage audio wav clip sound recording data file "
    "unknown unlabeled unlabelled"
)
#: How cameras and phones name their files.
_CAMERAS = "dsc dscn dscf dcim imgp pxl screenshot"
_RARE_SPLITS = "query gallery pred predict prediction submission unlabeled unlabelled"
_MONTH = re.compile(
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?"
)
_SPLIT_WORD = re.compile(SPLIT_WORD)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


def words_in(name: str) -> set[str]:
    """In lower case, and in the singular where that is a matter of an s."""
    found = (word.lower() for word in _WORD.findall(name))
    return {word if word in ("obs", "class") else word.removesuffix("s") for word in found}


def _mentions(name: str, words: str) -> bool:
    return not words_in(name).isdisjoint(words.split())


def names_a_target(name: str) -> bool:
    return _mentions(name, _TARGETS)


def names_an_input(name: str) -> bool:
    return (_mentions(name, _INPUTS) or _mentions(name, _MODALITIES)) and not names_a_target(name)


def inputs_in(names: Iterable[str]) -> list[str]:
    """Files without a word of their own are inputs too."""
    return [name for name in names if names_an_input(name) or not name]


def name_a_target(names: Collection[str]) -> bool:
    """Whether some of them do, and at least half are known as inputs or targets."""
    targets = sum(map(names_a_target, names))
    return 0 < targets < len(names) <= 2 * (targets + len(inputs_in(names)))


def name_input_and_target(names: Collection[str]) -> bool:
    """As images and masks do. Words such as noisy and clean could be classes as well."""
    known = [*inputs_in(names), *filter(names_a_target, names)]
    is_clear = not all(map(could_name_a_class, known)) and not name_modalities(names)
    return name_a_target(names) and bool(inputs_in(names)) and is_clear and not any(map(is_negated, names))


def name_modalities(names: Collection[str]) -> bool:
    return bool(names) and all(_mentions(name, _MODALITIES) for name in names)


def names_no_class(folder: str) -> bool:
    return folder.lower() in SPLIT_NAMES or folder.lower().removesuffix("s") in _NO_CLASSES.split()


def could_be_a_label(word: str) -> bool:
    """For the word before a file's number."""
    says_what_it_is = names_no_class(word) or any(
        word.lower() in each.split() for each in (_CAMERAS, _INPUTS, _SAMPLES)
    )
    return not (says_what_it_is or names_a_month(word) or word.lower() in SPLIT_NAMES)


def names_a_month(name: str) -> bool:
    return any(_MONTH.fullmatch(word.lower()) for word in _WORD.findall(name))


def split_words(names: Iterable[str]) -> set[str]:
    return {found[0].lower() for name in names if (found := _SPLIT_WORD.search(name))}


def names_a_rare_split(name: str) -> bool:
    return _mentions(name, _RARE_SPLITS)


def is_held_out(folder: str) -> bool:
    return bool(split_words([folder]) & EVALUATION_NAMES) or names_a_rare_split(folder)


def names_faultless(folder: str) -> bool:
    return _mentions(folder.rpartition("/")[2], "good normal ok")


def could_name_a_class(name: str) -> bool:
    return name.lower() in _ALSO_CLASSES


def is_negated(name: str) -> bool:
    """no_mask beside mask is a class, as is nontarget beside target."""
    return _mentions(name, "no non not without") or name.lower().startswith("non")


def names_pictures(name: str) -> bool:
    return _mentions(name, _PICTURES)


def names_batches(name: str) -> bool:
    return _mentions(name, _BATCHES)


def names_samples(name: str) -> bool:
    return _mentions(name, _SAMPLES)


def names_edges(name: str) -> bool:
    return name.lower() in _EDGES


def is_surely_a_label(name: str) -> bool:
    """Not such things as class_names and n_labels, nor the second array of an .npy file."""
    return looks_like_label(name) and not name[-1:].isdigit() and not _ABOUT_LABELS.fullmatch(name)


def only_numbers_differ(names: Iterable[str]) -> bool:
    return len(set(map(outline, names))) == 1


def looks_like_label(name: str) -> bool:
    return bool(_LABEL.fullmatch(name))


def describes_features(name: str) -> bool:
    """Such a variable's length says nothing about where the samples are."""
    return bool(_ABOUT_FEATURES.fullmatch(name))
