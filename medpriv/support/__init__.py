"""What every package uses: errors, files, settings and threads."""
