"""The prediction log: what each model saw and answered, as Parquet files. `files/prediction_log.py` reads them."""
