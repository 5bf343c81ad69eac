"""The molecule in a System: bond graph, held configuration and coordinates."""
