"""What every stage uses: errors, paths, files, processes, progress, privacy and asking the user."""
