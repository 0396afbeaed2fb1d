"""Decides where each field goes in an AnnData: in ``X``, ``layers``, ``raw``, ``obsm`` or ``obs``.

Both the export to ``.h5ad`` and ``to_anndata`` follow this.
"""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import TEXT, Array
from zarrloader.results.export.selection import ROW_FIELD, ExportedRows, has_nul, has_odd_times, varies_in_size
from zarrloader.store.schema import SOURCE_FILE, Field, categories_path
from zarrloader.store.store import Store

#: The names that an ingest gives AnnData's X, its raw.X, and an index without a name.
_X, _RAW, _OBS_NAMES = "x", "raw_x", "obs_names"
_NAMES_CELLS = re.compile(r"obs_names|barcodes?|cells?([_ ]?(ids?|names?|barcodes?))?", re.IGNORECASE)
_LONGEST_NAME = 200
_NAMES_AN_EMBEDDING = re.compile(r"^X_|(?i:embed|latent|pca|umap|tsne)")


class Genes(NamedTuple):
    """The index and the columns of an AnnData's ``var``."""

    names: Array
    columns: dict[str, Array]


class AnnDataPlaces(NamedTuple):
    """The exported fields, sorted into the parts of an AnnData."""

    x: Field | None
    layers: list[Field]
    raw: Field | None
    obsm: list[Field]
    obs: list[Field]
    #: The field that becomes ``obs_names``. If the sources had no names for their cells, it is the row numbers.
    names: Field

    @property
    def index_name(self) -> str | None:
        """The name for the index of ``obs``. It is None if a column has that name too, which pandas finds ambiguous."""
        return None if self.names in self.obs or self.names.name == _OBS_NAMES else self.names.name


def obstacle(selection: ExportedRows, field: Field) -> str | None:
    if field.kind == "time" and field.shape:
        return "it has several times in a row"
    return varies_in_size(field) or has_odd_times(field) or has_nul(selection, field)


def places_of(selection: ExportedRows) -> AnnDataPlaces:
    store, main = selection.store, _main_matrix(selection.store)
    main = main and next((field for field in selection.fields if field.name == main.name), main)  # in its exported type
    index, is_only_the_index = _cell_names(selection, main)
    scalars = [field for field in (*selection.fields, ROW_FIELD) if not field.shape]
    arrays = [field for field in selection.fields if field.shape]
    raw = next((field for field in arrays if field.name == _RAW and len(field.shape) == 1 and main in arrays), None)
    of_genes = [field for field in arrays if main and field != raw and _has_the_columns_of(main, field, store)]
    x = main if main in of_genes else next(iter(of_genes), None)
    return AnnDataPlaces(
        x,
        layers=[field for field in of_genes if field != x],
        raw=None if raw == x else raw,
        obsm=[field for field in arrays if field != raw and field not in of_genes],
        obs=[field for field in scalars if field != index or not is_only_the_index],
        names=index,
    )


def _main_matrix(store: Store) -> Field | None:
    """The field that plays the part of ``X``.

    It is chosen among all the store's fields, and not only the exported ones, so that an embedding that is exported
    alone still goes to ``obsm``.
    """
    matrices = [each for each in store.fields.values() if len(each.shape) == 1 and each.layout != "ragged"]
    ingested = [each for each in matrices if each.kind == "number" and each.name not in store.catalogue.added]
    return min(
        (each for each in ingested if not _NAMES_AN_EMBEDDING.search(each.name) or each.layout == "sparse"),
        key=lambda each: (each.name.lower() != _X, each.name == _RAW, store.features(each.name) is None),
        default=next((each for each in matrices if each.name == _X), None),
    )


def _has_the_columns_of(main: Field, field: Field, store: Store) -> bool:
    if field == main or field.shape != main.shape:
        return field == main
    if field.axes != (None,):
        return field.axes == main.axes
    own, genes = store.features(field.name), store.features(main.name)
    if own is not None:
        return genes is not None and np.array_equal(own, genes)
    # An ingested layer would have had the genes' names. A model's output for each gene has only the right width.
    could_have_names = genes is not None and field.name not in store.catalogue.added
    return not could_have_names and not _NAMES_AN_EMBEDDING.search(field.name)


def _cell_names(selection: ExportedRows, main: Field | None) -> tuple[Field, bool]:
    """The field that was probably the sources' index, and whether that is certain. A store does not record it."""
    store = selection.store
    scalars = [each for each in store.fields.values() if not each.shape and each.name not in store.catalogue.added]
    named = sorted((each for each in scalars if _NAMES_CELLS.fullmatch(each.name)), key=lambda f: f.name != _OBS_NAMES)
    # An ingest puts an AnnData's index before its columns, whatever the index is called.
    first = scalars[:1] if main and store.features(main.name) is not None else []
    is_h5ad = store.arrays[categories_path(SOURCE_FILE)].slice(0, 1)[0].endswith(".h5ad")
    for field in (each for each in (first + named if is_h5ad else named + first) if each.kind == "text"):
        found = selection.survey(field)
        if not (found.has_missing or found.has_nul) and found.longest <= _LONGEST_NAME:
            return field, is_h5ad or field in named
    return ROW_FIELD, False


def as_names(values: Array) -> Array:
    return values if values.dtype == TEXT else values.astype(str).astype(TEXT)


def genes_of(store: Store, matrix: Field | None) -> Genes:
    if matrix is None:
        return Genes(np.zeros(0, TEXT), {})
    main = _main_matrix(store)
    if main and matrix.name != _RAW and _has_the_columns_of(main, matrix, store):
        matrix = main  # it has the genes' names and columns, even if only a layer is exported
    names = store.axis_labels(matrix, 0)
    return Genes(as_names(np.arange(matrix.shape[0]) if names is None else names), store.feature_columns(matrix))


def column_names(store: Store, places: AnnDataPlaces) -> dict[str, Array]:
    """The feature names of the arrays in ``obsm``. They go to ``uns``, since ``obsm`` has no place for them."""
    found = {f"{field.name}_features": store.features(field.name) for field in places.obsm}
    return {key: names for key, names in found.items() if names is not None}
