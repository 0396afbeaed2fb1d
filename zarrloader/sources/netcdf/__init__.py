"""Classic NetCDF, and the CF conventions that it shares with NetCDF4."""
