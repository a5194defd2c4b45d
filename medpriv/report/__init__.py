"""The report that accompanies a release."""
