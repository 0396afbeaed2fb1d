"""Field specs and a stream of rows to a committed repository. Nothing here knows where rows come from."""
