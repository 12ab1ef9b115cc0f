"""DeepRec's predict route."""
