"""Finds the two files that belong to a 10x Genomics matrix: the list of barcodes and the list of genes."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.kinds import listed_source, path_of
from zarrloader.sources.file import PARTNER_STAMPS, Source
from zarrloader.sources.packing.layers import without_compression

_BARCODES, _GENES = ("barcodes",), ("features", "genes")
_LIST_ENDINGS = (".tsv", ".txt")
_SEPARATORS = re.compile(r"[-_. ]+")
#: Cell Ranger and STARsolo write a "raw" and a "filtered" matrix for each run. This finds the word in the first.
_RAW_FOLDER = re.compile(r"(?<![a-z])raw(?=_feature_bc_matri|_gene_bc_matri|/)")

#: Identifies a list by its folder, the word for what it lists (such as barcodes), and the rest of its name.
_Key = tuple[str, str, str]


class PartnerFinder:
    """Matches each matrix with its two lists.

    One folder may hold many samples, because GEO puts the sample's name first, as in GSM1_liver_barcodes.tsv.gz.
    """

    def __init__(self) -> None:
        self._lists: dict[_Key, Source] = {}
        self._listed_folders: set[str] = set()

    def add(self, files: Iterable[Source]) -> None:
        for file in files:
            if without_compression(path_of(file).lower()).endswith(_LIST_ENDINGS):
                folder, stem = _folder_and_stem(file)
                for word in (*_BARCODES, *_GENES):
                    if word in stem:
                        self._keep((folder, word, _without(word, stem)), file)

    def _keep(self, key: _Key, file: Source) -> None:
        """Remember a list. If there is a compressed copy too, the choice does not depend on which comes first."""
        if key not in self._lists or file.url < self._lists[key].url:
            self._lists[key] = file

    def with_partners(self, matrix: Source) -> Source:
        """Return the matrix with its two lists as ``partners``, or unchanged if either list is missing.

        For a matrix in an archive, the archive's members must have been given to ``add`` before.
        """
        if not matrix.inside:
            self._list_folder_of(matrix)
        folder, stem = _folder_and_stem(matrix)
        sample = _without("matrix", stem)
        partners = []
        for words in (_BARCODES, _GENES):
            keys = [key for word in words if (key := (folder, word, sample)) in self._lists]
            if not keys:
                return matrix
            partners.append(self._lists[keys[0]])
        stamp = PARTNER_STAMPS.join(source.stamp for source in (matrix, *partners))
        return replace(matrix, partners=tuple(partners), stamp=stamp)

    def _list_folder_of(self, matrix: Source) -> None:
        folder = posixpath.dirname(matrix.key)
        if (url := matrix.storage.name(folder)) not in self._listed_folders:
            self._listed_folders.add(url)
            self.add(listed_source(matrix.storage, key, entry) for key, entry in matrix.storage.list(folder).items())


def _folder_and_stem(file: Source) -> tuple[str, str]:
    folder, _, name = file.url.rpartition("/")
    return folder, without_compression(name.lower()).rpartition(".")[0]


def _without(word: str, stem: str) -> str:
    before, _, after = stem.rpartition(word)
    return _SEPARATORS.sub("_", f"{before}_{after}").strip("_")


def refuse_raw_beside_filtered(sources: Sequence[Source]) -> None:
    """Stop if both matrices of one run are sources, because the raw one holds the filtered one's cells again."""
    urls = {source.url for source in sources if source.partners}
    for raw in sorted(urls):
        for word in _RAW_FOLDER.finditer(raw):
            if (filtered := f"{raw[: word.start()]}filtered{raw[word.end() :]}") in urls:
                raise SourceError(
                    f"{raw} holds the cells of {filtered} again, among empty droplets. Name only one of the two "
                    "folders, or a glob such as 'data/*/filtered*'. Unpack an archive that holds both."
                )
