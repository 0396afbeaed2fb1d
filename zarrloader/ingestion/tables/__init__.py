"""From the headers of tables to variables. Only ``shaping`` is imported before a table has been seen."""
