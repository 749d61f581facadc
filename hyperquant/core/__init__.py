"""What every other package needs: errors, the result, files, the cache, units, progress and logging."""
