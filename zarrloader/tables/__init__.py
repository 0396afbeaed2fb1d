"""The readers of tables: CSV and other delimited text, workbooks, Parquet, Arrow and JSON Lines.

A data table is read twice. The first pass is a survey, which finds its rows and what each column holds, and gives a
``TableFile``. ``variables`` then chooses each column's type over all the files, and the second pass converts the
values. ``formats`` is the way in. Label tables are held in memory instead, by ``small`` and ``parsing``.

pyarrow is slow to import. The modules ``formats``, ``table``, ``small``, ``grid`` and ``parsing`` import it only when
they need it, so other packages may import these at any time.
"""
