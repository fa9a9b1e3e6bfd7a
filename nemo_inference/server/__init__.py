"""HTTP: Flask routes on waitress, with connection limits, API keys, metrics and the web page."""
