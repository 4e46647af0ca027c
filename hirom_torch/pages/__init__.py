"""What the reports on models and on trees share: the page, the look of plots, and the purity measures."""
