"""TensorFlow's model files as a back end of `whynan precision`."""
