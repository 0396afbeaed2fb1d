"""The kinds of sample: which samples a split has, and which rows each is made of."""
