"""The output directory: Parquet rows, the manifest and the summary."""
