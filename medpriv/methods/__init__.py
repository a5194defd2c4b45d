"""One folder for each method, with its record in ``__init__.py``."""
