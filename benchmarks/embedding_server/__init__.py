"""The example embedding server on real texts, beside sentence-transformers."""
