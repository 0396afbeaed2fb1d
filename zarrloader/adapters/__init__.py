"""Batches for PyTorch, Keras, tf.data and JAX. Only these modules import a framework."""
