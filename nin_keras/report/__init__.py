"""The HTML report, charts and heatmap images."""
