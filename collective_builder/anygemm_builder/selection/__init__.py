"""Chooses a config: lists the candidates, applies the rules, and scores what is left."""
