"""Search, and the cached decoding step that it drives."""
