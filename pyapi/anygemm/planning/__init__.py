"""A request becomes a decision, and then launches. Plans, their explanations and tuning are here too."""
