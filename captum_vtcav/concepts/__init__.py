"""Visual-TCAV: concept activation vectors, their maps and their attributions."""
