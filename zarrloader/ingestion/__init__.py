"""Sources to a store: plan from the headers, then run independent, repeatable tasks."""
