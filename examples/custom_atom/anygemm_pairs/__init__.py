"""An anygemm plug-in that adds one atom to the host back end. docs/bring-up.md explains it."""
