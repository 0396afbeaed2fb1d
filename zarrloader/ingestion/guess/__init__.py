"""The second stage of an ingest: decides what the options leave open, from names and shapes.

``guesser.guess_interpretation`` is the way in. It returns an ``Interpretation``, or raises an error that asks the user
to choose between some commands. Four questions each have a table of rules (see ``rules``):

- ``file_pairs``: do some files hold different fields of the same samples, as images and masks do?
- ``repeated_variables``: do numbered or named variables in a file hold rows of one field?
- ``levels`` and ``file_names``: which folders and names are splits or classes?
- ``sample_or_batch``: is a file one sample, or many?

``arrangements`` combines the first three answers into proposals, and ``completion`` works one proposal out in full.
"""
