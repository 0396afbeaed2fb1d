"""Hypothesis strategies that the tests of orders share."""

import numpy as np
from hypothesis import strategies as st

#: Which rows a split holds. The last is always one of them.
masks = st.builds(
    lambda rows, share, seed: np.append(np.random.default_rng(seed).random(rows) < share, True),
    st.integers(0, 700),
    st.sampled_from([0.05, 0.5, 1]),
    st.integers(0, 9),
)
