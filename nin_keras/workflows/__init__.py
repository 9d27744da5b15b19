"""End-to-end workflows: training, hyperparameter search, studies, prediction and heatmaps."""
