"""Our modules, which take the place of Transformers' own."""
