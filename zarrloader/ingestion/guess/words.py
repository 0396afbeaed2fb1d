"""What the names of variables and folders suggest."""

import re

from zarrloader.text import EVALUATION_NAMES, TRAINING_NAMES

SPLIT_NAMES = TRAINING_NAMES | EVALUATION_NAMES
#: "1" is the second array of an .npy file.
_LABEL = re.compile(r"(.*[_./])?(y|labels?|lbls?|targets?|class|gnd|1)([_./].*)?", re.IGNORECASE)
_ABOUT_FEATURES = re.compile(
    r".*(feature_?names?|columns|channels?|genes?|wavelengths?|mean|std|sigma|scale|classes|class_?names?)",
    re.IGNORECASE,
)


def looks_like_label(name: str) -> bool:
    return bool(_LABEL.fullmatch(name))


def describes_features(name: str) -> bool:
    """Such a variable's length says nothing about where the samples are."""
    return bool(_ABOUT_FEATURES.fullmatch(name))
