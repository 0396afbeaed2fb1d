"""Label tables, as spreadsheets save them. They are joined by name, never by row order."""
