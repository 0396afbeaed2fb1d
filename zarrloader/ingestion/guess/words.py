"""The vocabulary of the guessing rules: what the name of a variable, a file or a folder suggests.

Most of these are functions that test one name. Those that begin with ``name_`` test a whole collection of names. To
teach the rules another word for a mask or an input, add it here.
"""

import re
from collections.abc import Callable, Collection, Iterable

from zarrloader.ingestion.patterns import SPLIT_NAMES, SPLIT_WORD, outline
from zarrloader.text import EVALUATION_NAMES

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SPLIT_WORD = re.compile(SPLIT_WORD)


def words_in(name: str) -> set[str]:
    """Return the words of a name in lower case, without the s of a plural."""
    found = (word.lower() for word in _WORD.findall(name))
    return {word if word in ("obs", "class") else word.removesuffix("s") for word in found}


def _mentions(words: str) -> Callable[[str], bool]:
    """Make a test of whether a name contains any of these words, which are separated by spaces."""
    known = frozenset(words.split())
    return lambda name: not known.isdisjoint(words_in(name))


def _is(pattern: str) -> Callable[[str], bool]:
    """Make a test of whether a whole name matches a regular expression, in any letter case."""
    compiled = re.compile(pattern, re.IGNORECASE)
    return lambda name: compiled.fullmatch(name) is not None


names_a_target = _mentions(
    "y label lbl mask target tgt gt seg segmentation annotation annot trimap output truth groundtruth clean hr depth "
    "action semantic instance panoptic"
)
_mentions_an_input = _mentions(
    "x image imaging img input data feature feat signal source src noisy lr volume scan frame obs observation state rgb"
)
#: Kinds of picture that are taken of the same subject, such as CT and MRI.
_names_a_modality = _mentions("ct cbct mr mri pet t ce flair dwi adc sar nir ir optical thermal")
names_pictures = _mentions("image img mask seg segmentation slice frame scan volume rgb depth patch tile lr hr")
names_batches = _mentions("part shard batch chunk block episode ep demo traj trajectory rollout run session fold")
names_episodes = _mentions("episode ep demo traj trajectory rollout")
names_samples = _mentions("id sample example item trial")
names_faultless = _mentions("good normal ok")
names_a_rare_split = _mentions("query gallery pred predict prediction submission unlabeled unlabelled")
names_a_month = _mentions(
    "jan january feb february mar march apr april may jun june jul july aug august sep sept september oct october "
    "nov november dec december"
)
names_what_is_static = _mentions("static constant invariant orography orog topography lsm landmask")
_mentions_no = _mentions("no non not without")
names_edges = _is("edge_(index|attr|feat)|senders|receivers|adj|adjacency")
#: Words for inputs and targets that could just as well be classes, as the folders clean and noisy could.
could_name_a_class = _is("noisy|clean|source|target|signal|lr|hr|mask|x|y")
#: Folders that only say what kind of files they hold, or that those files have no class.
names_no_class = _is(
    "(image|img|picture|photo|jpe?g|png|jpegimage|audio|wav|clip|sound|recording|data|file)s?|unknown|unlabell?ed|"
    + "|".join(SPLIT_NAMES)
)
#: Words that cameras and scripts put before a file's number.
_is_automatic = _is("dsc[nf]?|dcim|imgp|pxl|screenshot|frame|scan|slice|tile|patch|sample|example|item|trial|id")
#: The name "1" counts because it is the second array of an .npy file, which often holds the labels.
looks_like_label = _is(r"(.*[_./])?(y|labels?|lbls?|targets?|class|gnd|1)([_./].*)?")
_describes_labels = _is(r"(.*[_./])?(n|num|nb)_.*|.*(names?|maps?|count|weights?|dict|list)")
#: Variables that describe features or classes. Their length says nothing about which axis has the samples.
describes_features = _is(
    r".*(feature_?names?|columns|channels?|genes?|wavelengths?|mean|std|sigma|scale|classes|class_?names?)"
    r"|[txyz][-_]coord(inate)?s?"
)


def names_an_input(name: str) -> bool:
    return (_mentions_an_input(name) or _names_a_modality(name)) and not names_a_target(name)


def inputs_in(names: Iterable[str]) -> list[str]:
    """Return the names that suggest inputs. An empty name counts, as abc.png beside abc_mask.png is the input."""
    return [name for name in names if names_an_input(name) or not name]


def name_a_target(names: Collection[str]) -> bool:
    """Whether some of the names are targets but not all, and at least half are known as inputs or targets."""
    targets = sum(map(names_a_target, names))
    return 0 < targets < len(names) <= 2 * (targets + len(inputs_in(names)))


def name_input_and_target(names: Collection[str]) -> bool:
    """Whether the names clearly are inputs and targets, as images and masks are. Noisy and clean could be classes."""
    known = [*inputs_in(names), *filter(names_a_target, names)]
    is_clear = not all(map(could_name_a_class, known)) and not name_modalities(names)
    return name_a_target(names) and bool(inputs_in(names)) and is_clear and not any(map(is_negated, names))


def name_modalities(names: Collection[str]) -> bool:
    """Whether each name is a modality, as t1 and t2 are.

    Words that all share do not count, so ct_liver and ct_lung fail.
    """
    parts = [set(re.split(r"[\W_]+", name)) for name in names]
    shared = set.intersection(*parts) if len(parts) > 1 else set()
    return bool(names) and all(_names_a_modality(" ".join(own - shared)) for own in parts)


def is_negated(name: str) -> bool:
    """Whether a name is a negation, such as no_mask or nontarget. Beside mask or target, that makes both classes."""
    return _mentions_no(name) or name.lower().startswith("non")


def could_be_a_label(word: str) -> bool:
    """Whether the word before a file's number could be its class, and is not just what a camera or a script wrote."""
    return not (names_no_class(word) or _is_automatic(word) or (names_a_month(word) and word.isalpha()))


def is_surely_a_label(name: str) -> bool:
    """Like ``looks_like_label``, but false for class_names, n_labels and the second array of an .npy file."""
    return looks_like_label(name) and not name[-1:].isdigit() and not _describes_labels(name)


def split_words(names: Iterable[str]) -> set[str]:
    """Return the splits that these names mention, in lower case."""
    return {found[0].lower() for name in names if (found := _SPLIT_WORD.search(name))}


def is_held_out(folder: str) -> bool:
    return bool(split_words([folder]) & EVALUATION_NAMES) or names_a_rare_split(folder)


def only_numbers_differ(names: Iterable[str]) -> bool:
    return len(set(map(outline, names))) == 1
