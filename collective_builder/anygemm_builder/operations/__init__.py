"""How each operation poses its problem, and which launches compute it."""
