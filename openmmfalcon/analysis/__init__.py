"""What an ensemble says about its molecule: surfaces, conformer states and derived quantities."""
