"""Where the weights come from: one file for each format of checkpoint."""
