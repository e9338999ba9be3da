"""Worker processes: starting them, giving them jobs, watching them and ending them."""
