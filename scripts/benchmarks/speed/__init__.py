"""Speed comparisons with other ways to train and run a judge."""
