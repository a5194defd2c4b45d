"""Codecs: how a teacher's mask becomes a short vector that takes noise well."""
