"""What every compiler needs: the signature probe, the cache and the choice of architecture."""
