"""Builds the AnnData that ``to_anndata`` returns, with all its rows in memory."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from zarrloader.errors import UsageError, needs_extra
from zarrloader.manifest.committed import CommittedManifest
from zarrloader.results.export import anndata_places
from zarrloader.results.export.selection import ExportedRows
from zarrloader.store.schema import Field


def to_anndata(manifest: CommittedManifest, split: str | None, fields: Any) -> Any:
    with needs_extra("anndata"):
        import anndata

    selection = ExportedRows.of(manifest, split, fields).in_given_types()
    for field in selection.fields:
        if cause := anndata_places.obstacle(selection, field):
            raise UsageError(f"An AnnData cannot hold the field {field.name}, because {cause}. Name others in fields=.")
    store, places = selection.store, anndata_places.places_of(selection)
    rows = np.concatenate([np.zeros(0, np.int64), *selection.numbers()])

    def read(field: Field) -> Any:
        stored = selection.take(field, rows)
        if field.kind == "category":
            texts, new_codes = selection.categories(field)
            return pd.Categorical.from_codes(new_codes[stored.to_dense()], texts)
        # Much of scanpy accepts SciPy's sparse matrices, but not yet its sparse arrays.
        return scipy.sparse.csr_matrix(stored.native()) if field.layout == "sparse" else stored.native()

    def var(matrix: Field | None) -> Any:
        genes = anndata_places.genes_of(store, matrix)
        return pd.DataFrame(genes.columns, genes.names)

    names = pd.Index(anndata_places.as_names(read(places.names)), name=places.index_name)
    return anndata.AnnData(
        X=places.x and read(places.x),
        obs=pd.DataFrame({field.name: read(field) for field in places.obs}, names),
        var=var(places.x),
        obsm={field.name: read(field) for field in places.obsm},
        layers={field.name: read(field) for field in places.layers},
        raw=places.raw and {"X": read(places.raw), "var": var(places.raw)},
        uns=anndata_places.column_names(store, places),
    )
