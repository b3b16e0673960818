"""What a back end provides, and the registry of those that are installed."""
