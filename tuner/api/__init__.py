"""What `import tuner` offers: `tuning` runs the loop, and `records` queries its results."""
