"""A Flask application with one global client, which each worker's threads share.

python -m server_stub 127.0.0.1:7400
gunicorn --chdir examples --preload --workers 2 --threads 8 flask_app:app
"""

import os

from flask import Flask

import pipeclient

app = Flask(__name__)
backend = pipeclient.blocking.Client(os.environ.get("BACKEND", "127.0.0.1:7400"), timeout=10)
# Fails at startup if the backend is unreachable. Each forked worker opens its own connection.
backend.wait_connected()


@app.get("/echo/<word>")
def echo(word: str) -> dict[str, str]:
    return {"echo": backend.call(word.encode(), idempotent=True).body.decode()}


@app.errorhandler(pipeclient.PipeError)
def handle_backend_error(error: pipeclient.PipeError) -> tuple[dict[str, str], int]:
    app.logger.warning("the backend failed: %s", error)
    return {"error": "the backend failed"}, 504 if isinstance(error, TimeoutError) else 502
