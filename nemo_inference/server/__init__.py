"""The Flask app on waitress: each protocol is a translation to and from the same query."""
