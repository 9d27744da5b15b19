"""Images and labels from directories, arrays and TFDS. Nothing here imports Keras."""
