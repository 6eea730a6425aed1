"""Files in, tensors and metadata out."""
