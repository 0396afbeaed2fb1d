"""Results: what a function makes of the rows goes into the store, and fields go out to other formats."""
