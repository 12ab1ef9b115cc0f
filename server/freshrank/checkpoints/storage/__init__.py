"""Where those files lie: a folder or an S3 bucket."""
