"""Nearest neighbours: a product whose sink keeps each row's lowest score, between passes that prepare and finish it."""
