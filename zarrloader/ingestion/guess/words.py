"""What the names of variables and folders suggest."""

import re
from collections.abc import Iterable

from zarrloader.ingestion.patterns import outline

#: "1" is the second array of an .npy file.
_LABEL = re.compile(r"(.*[_./])?(y|labels?|lbls?|targets?|class|gnd|1)([_./].*)?", re.IGNORECASE)
_ABOUT_FEATURES = re.compile(
    r".*(feature_?names?|columns|channels?|genes?|wavelengths?|mean|std|sigma|scale|classes|class_?names?)",
    re.IGNORECASE,
)
_ABOUT_LABELS = re.compile(r"(.*[_./])?(n|num|nb)_.*|.*(names?|maps?|count|weights?|dict|list)", re.IGNORECASE)

_INPUTS = "x image img input data feature feat signal source src noisy lr volume scan frame obs observation state rgb"
_TARGETS = (
    "y label lbl mask target tgt gt seg segmentation annotation trimap output truth groundtruth clean hr depth action"
)
#: Words of those that name classes just as well, as in the folders clean and noisy.
_ALSO_CLASSES = frozenset({"noisy", "clean", "source", "target", "signal", "lr", "hr", "mask", "x", "y"})
#: Kinds of picture that are taken of the same subject.
_MODALITIES = "ct cbct mr mri pet t ce flair dwi adc sar nir ir optical thermal"
_PICTURES = "image img mask seg segmentation slice frame scan volume rgb depth patch tile lr hr"
_BATCHES = "part shard batch chunk block episode ep demo traj trajectory rollout run session fold"
_SAMPLES = "id sample example item trial"
_EDGES = frozenset({"edge_index", "edge_attr", "edge_feat", "senders", "receivers", "adj", "adjacency"})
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
    return (_mentions(name, _INPUTS) or names_a_modality(name)) and not names_a_target(name)


def names_a_modality(name: str) -> bool:
    return _mentions(name, _MODALITIES)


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
