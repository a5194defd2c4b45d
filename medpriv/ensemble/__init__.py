"""Teachers, codecs and private voting."""
