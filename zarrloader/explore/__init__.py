"""The ways to look at a repository without a loader: reading rows, xarray, statistics and the HTML report.

The methods of ``Repository`` call these modules, and nothing here changes a repository.
"""
