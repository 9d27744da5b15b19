"""Settings, recipes, the tables of networks, and `resolve_settings`. No module here imports Keras."""
