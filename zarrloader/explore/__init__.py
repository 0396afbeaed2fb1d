"""Looking at a repository: xarray, statistics and the report."""
