exports_files(["export_lstm.py"])
